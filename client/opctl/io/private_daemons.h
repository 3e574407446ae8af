/* Two daemons of our own that serve one model, in float32 and in a lower precision. They and their
 * temporary folder go when opctl ends, however it ends. */
#ifndef OPCTL_IO_PRIVATE_DAEMONS_H
#define OPCTL_IO_PRIVATE_DAEMONS_H

#include "client/opctl/io/daemon.h"

#include <sys/types.h>

enum side {
    SIDE_FLOAT32,
    SIDE_REDUCED,
    SIDE_COUNT
};

struct private_daemons {
    struct cli clis[SIDE_COUNT]; /* connected, with the model as their subject */
    pid_t pids[SIDE_COUNT];
    pid_t cleaner;
    int exit_pipe;
};

/* The subject is a file that ends in .onnx, or else a model whose file the user's daemon names.
 * Returns once both serve it, or fails. */
struct private_daemons private_daemons_start(struct cli *cli,
                                             const char *const precisions[SIDE_COUNT]);
void private_daemons_stop(struct private_daemons *daemons);

#endif

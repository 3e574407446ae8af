/* Two daemons of our own that serve one model, in float32 and in a lower precision. They and their
 * temporary folder go when opctl ends, however it ends. */
#ifndef OPCTL_IO_PRIVATE_DAEMONS_H
#define OPCTL_IO_PRIVATE_DAEMONS_H

#include "client/opctl/io/model_files.h"

#include <sys/types.h>

enum side {
    SIDE_FLOAT32,
    SIDE_REDUCED,
    SIDE_COUNT
};

struct private_daemons {
    const char *folder;
    struct model_files model;
    struct cli clis[SIDE_COUNT]; /* connected, with the model as their subject */
    pid_t pids[SIDE_COUNT];
    pid_t cleaner;
    int exit_pipe;
};

/* Only makes the folder. */
struct private_daemons private_daemons_prepare(const struct cli *cli,
                                               const struct model_files *model);

/* The side serves `file`, an absolute path, under the model's name and with its settings. */
void private_daemons_start(struct private_daemons *daemons, enum side side, const char *file,
                           const char *precision);

/* Returns once it does, or fails. */
void private_daemons_await(struct private_daemons *daemons, enum side side);

/* Both have been started. */
void private_daemons_stop(struct private_daemons *daemons);

#endif

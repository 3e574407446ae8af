/* Two daemons of our own that serve one model, in float32 and in a lower precision. They and their
 * temporary folder go when opctl ends, however it ends. */
#ifndef OPCTL_TWINS_H
#define OPCTL_TWINS_H

#include "client/opctl/session.h"

#include <sys/types.h>

enum twin {
    TWIN_WIDE,
    TWIN_NARROW,
    TWIN_COUNT
};

struct twins {
    struct session sessions[TWIN_COUNT]; /* connected, with the model as their subject */
    pid_t daemons[TWIN_COUNT];
    pid_t sweeper;
    int lifeline;
};

/* The subject is a file that ends in .onnx, or else a model whose file the session's daemon names.
 * Returns once both serve it, or fails. */
struct twins twins_start(struct session *session, const char *const precisions[TWIN_COUNT]);
void twins_stop(struct twins *twins);

#endif

/* Times plans on scratch memory. One thread at a time: it uses gpu.search_stream. */
#ifndef CUDNN_TRIAL_H
#define CUDNN_TRIAL_H

#include "plugins/cudnn/kernels.h"
#include "plugins/cudnn/search.h"

struct trial {
    const opd_host *host;
    const struct problem *problem;
    struct addresses addresses; /* x starts the one allocation of all but the workspace */
    size_t workspace_bytes;
    struct map tail;
    void *events[2];
};

/* After a failure too, call trial_fini(). */
opd_status trial_init(struct trial *trial, const opd_host *host, const struct problem *problem,
                      opd_error *error);
void trial_fini(struct trial *trial);

/* The time of one run, with the pass for the tail if the plan leaves that. A plan that cannot run,
 * or cannot be recorded, fails here and not in a request. */
opd_status trial_time(struct trial *trial, const struct plan *plan, int64_t *nanoseconds,
                      opd_error *error);

#endif

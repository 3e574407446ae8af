/* Times plans on scratch memory. One thread at a time: it uses gpu.search_stream. */
#ifndef CUDNN_BENCHMARK_H
#define CUDNN_BENCHMARK_H

#include "plugins/cudnn/graph.h"
#include "plugins/cudnn/kernels.h"

struct conv_benchmark {
    const opd_host *host;
    const struct conv_problem *problem;
    struct addresses addresses; /* x starts the one allocation of all but the workspace */
    size_t workspace_bytes;
    struct map_args post_ops;
    void *events[2];
};

/* After a failure too, call benchmark_fini(). */
opd_status benchmark_init(struct conv_benchmark *benchmark, const opd_host *host,
                          const struct conv_problem *problem, opd_error *error);
void benchmark_fini(struct conv_benchmark *benchmark);

/* The time of one run, with the pass for the post-ops if the plan leaves those. A plan that cannot
 * run, or cannot be recorded, fails here and not in a request. */
opd_status benchmark_time(struct conv_benchmark *benchmark, const struct conv_plan *plan,
                          int64_t *nanoseconds, opd_error *error);

#endif

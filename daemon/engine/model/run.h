/* One pass of a model over one batch: begin, gather each request's inputs, start, finish, scatter
 * each request's outputs, end. The run has the arena from a successful begin to its end. */
#ifndef ENGINE_RUN_H
#define ENGINE_RUN_H

#include "daemon/engine/execution.h"
#include "daemon/engine/model.h"

struct run_options {
    bool strict;     /* later stages are checked as they are planned */
    bool timed;      /* for a profile */
    bool aside;      /* beside the jobs, with its own memory and no hold on the threads; CPU only */
    int64_t samples; /* if fewer than the query's batch are gathered, how many; else 0 */
};

struct run {
    struct model *model;
    struct query query;
    struct run_options options;
    struct entry **stages; /* those planned so far */
    size_t stage_count;
    struct execution execution; /* of the last of them */
};

/* Fails with OPD_FORMAT_MISMATCH, naming the first conversion, if the plan has one. */
opd_status plan_check_strict(const struct plan *plan, opd_error *error);

/* Call run_end() whatever the result. A zeroed run needs none. */
opd_status run_begin(struct run *run, struct model *model, const struct query *query,
                     struct run_options options, opd_error *error);
void run_end(struct run *run);

/* Copies in one request's share of an input, which starts at index `first` of axis 0. */
void run_gather(struct run *run, size_t input, const opd_tensor *from, int64_t first);

/* Has `fill` write `count` such rows instead. It may be called more than once. */
void run_fill(struct run *run, size_t input, int64_t first, int64_t count, filler *fill,
              void *context);

/* Between these two a device may be at work, and the host is free. */
opd_status run_start(struct run *run, opd_error *error);
opd_status run_finish(struct run *run, opd_error *error);

/* If this holds for a run that has started, another may begin before it is finished. If it holds
 * for that one too, it may also be gathered and started. */
bool run_can_overlap(const struct run *run);

/* Outputs are counted among the wanted ones. The format is the one that costs least to deliver, and
 * the dtype is the one that it is held in. */
opd_tensor run_output(const struct run *run, size_t output);

/* Copies `from`, a part of run_output(), to the output's own dtype, and adds the time to its step.
 */
void run_scatter(struct run *run, size_t output, const opd_tensor *to, const opd_tensor *from);

#endif

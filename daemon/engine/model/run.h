/* One run of a model over one batch, with a context for each of its stages: begin, gather each
 * request's inputs, run the steps, finish, scatter each request's outputs, end. From a successful
 * begin to its end, a run has its working memory, and keeps its plans and its model alive. */
#ifndef ENGINE_MODEL_RUN_H
#define ENGINE_MODEL_RUN_H

#include "daemon/engine/model/model.h"
#include "daemon/engine/runtime/executor.h"

struct run {
    struct model *model;
    struct query query;
    struct run_options options;
    struct context *first; /* a list of the stages that have begun */
    struct context *last;  /* the only one with working memory */
    size_t stage_count;
};

/* Fails with OPD_FORMAT_MISMATCH, naming the first conversion, if the plan has one. */
opd_status plan_check_strict(const struct plan *plan, opd_error *error);

/* Call run_end() whatever the result. A zeroed run needs none. */
opd_status run_begin(struct run *run, struct model *model, const struct query *query,
                     struct run_options options, opd_error *error);
void run_end(struct run *run);

/* Copies in one request's share of an input, which starts at index `first` of axis 0. */
void run_gather(struct run *run, size_t input, const opd_tensor *from, int64_t first);

/* Runs the steps, and sets run->last->outcome. Once it is done, a device may be at work until
 * run_finish(). */
opd_status run_steps(struct run *run, opd_error *error);
opd_status run_finish(struct run *run, opd_error *error);

/* If this holds for a run whose steps are done, another may begin before it is finished. If it
 * holds for that one too, it may also be gathered and run. */
bool run_can_overlap(const struct run *run);

/* Copies `from`, a part of executor_output(), to the output's own dtype, and adds the time to its
 * step.
 */
void run_scatter(struct run *run, size_t output, const opd_tensor *to, const opd_tensor *from);

#endif

/* Says what a plan does and why, in the words of the protocol. */
#ifndef PLAN_EXPLAIN_H
#define PLAN_EXPLAIN_H

#include "daemon/engine/plan/plan.h"
#include "proto/msgpack/pack.h"

/* Adds the keys of an `explain` reply that describe the plan as a whole to the open map. */
void explain_plan(const struct plan *plan, struct pack *pack);

/* How steps have run, if they have. */
struct timing {
    const struct step_time *times; /* or NULL */
    int64_t origin_ns;
    int64_t calls;
    bool later; /* after the model's first stage */
};

/* A node that was computed without a plan, or a conversion for one. */
struct eager_step {
    const struct node *node; /* of which only the names are read */
    enum action action;
    const struct kernel *kernel;
    double flops; /* these two are sums over all calls */
    size_t bytes;
    uint32_t threads;
    opd_tensor **tensors; /* the inputs and then the outputs; NULL where absent */
    const opd_value **values;
    size_t input_count;
    size_t output_count;
};

/* These add steps to the open array. */
void explain_steps(const struct plan *plan, const struct timing *timing, struct pack *pack);
void explain_eager_step(const struct eager_step *step, const struct timing *timing,
                        struct pack *pack);

/* Sets the message to the reason for a conversion: the operator, the tensor and both formats. */
void explain_conversion(const struct plan *plan, const struct step *step, opd_error *error);
void explain_eager_conversion(const struct eager_step *step, opd_error *error);

#endif

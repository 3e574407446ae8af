/* Says what a plan does and why, in the words of the protocol. */
#ifndef PLAN_EXPLAIN_H
#define PLAN_EXPLAIN_H

#include "daemon/engine/plan/plan.h"
#include "proto/msgpack/pack.h"

/* Adds the keys of an `explain` reply to the open map. */
void explain_plan(const struct plan *plan, struct pack *pack);

/* Adds the steps to the open array, with a run's times since `origin_ns` unless those are NULL. */
void explain_steps(const struct plan *plan, const struct step_time *times, int64_t origin_ns,
                   struct pack *pack);

/* Sets the message to the reason for a conversion: the operator, the tensor and both formats. */
void explain_conversion(const struct plan *plan, const struct step *step, opd_error *error);

#endif

/* What the host adds to the kernels' own estimates. All costs are nanoseconds, on one nominal core
 * or on the whole device. */
#ifndef PLAN_COSTS_H
#define PLAN_COSTS_H

#include "daemon/engine/plan/action.h"

/* A candidate's estimate, and what the host must do around the call. */
double candidate_cost(const struct policy *policy, const struct candidate *candidate);

/* Of reading or writing this much more, within a kernel. */
double traffic_cost(const struct policy *policy, unsigned storage, size_t bytes);

/* Of reading a tensor once, in another order than it lies in. */
double wrong_order_cost(const struct policy *policy, const struct value *value, unsigned storage);

/* Of a change of layout on the host, with the fixed penalty. */
double conversion_cost(const struct value *value);

/* Of a pass between two storages in one memory, which keeps the strides unless it `rearranges`. */
double move_cost(const struct policy *policy, const struct value *value, unsigned from, unsigned to,
                 bool rearranges);

/* Of a copy to or from the device in the middle of a run. */
double transfer_cost(const struct policy *policy, const struct value *value, unsigned storage);

/* Of gathering to this storage, or scattering from it, above what that costs in any case. */
double edge_cost(const struct policy *policy, const struct value *value, unsigned storage,
                 bool rearranges);

#endif

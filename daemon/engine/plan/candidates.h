/* The ways to compute each node, alone or as the start of a region, before layouts are chosen. */
#ifndef PLAN_CANDIDATES_H
#define PLAN_CANDIDATES_H

#include "daemon/engine/plan/action.h"

/* Lists in `pool` the candidates that start at `node`, less any that another beats in every layout.
 * With `like`, only the one that does the same as it does in another copy of the graph. */
opd_status candidates_find(const opd_host *host, const struct node *node,
                           const struct policy *policy, const struct candidate *like,
                           struct pool *pool, struct candidate **list, opd_error *error);

/* The storages at which a kernel or a place takes an input, or the one at which it makes an output.
 */
unsigned candidate_storages(const struct candidate *candidate, size_t index, bool output);

/* The first of those, which is wide if any is. */
static inline unsigned candidate_storage(const struct candidate *candidate, size_t index,
                                         bool output)
{
    return (unsigned)__builtin_ctz(candidate_storages(candidate, index, output));
}

/* A kernel's call as `supports` sees it, with the variant once that is known. */
opd_call candidate_call(const opd_host *host, const struct policy *policy,
                        const struct candidate *candidate);

/* Appends to a message why each kernel that the policy allows refuses the node. */
void candidates_explain(const opd_host *host, const struct node *node, const struct policy *policy,
                        opd_error *error);

/* The same for the quantised kernels alone. Returns whether any takes the node. */
bool candidates_explain_quantized(const opd_host *host, const struct node *node,
                                  const struct policy *policy, opd_error *error);

/* Whether two regions have the same nodes and inputs. */
bool regions_equal(const opd_region *a, const opd_region *b);

/* A copy of the region and its lists, or NULL. */
opd_region *region_copy(struct pool *pool, const opd_region *region);

/* The index in the graph of the first node of the region that reads this value, or SIZE_MAX. */
size_t region_first_use(const opd_region *region, const opd_value *value);

/* Whether an offer made at `first` keeps the rules of opd_region. */
bool region_is_valid(const opd_region *region, const struct node *first);

/* The same, but it may also start at a DequantizeLinear of an input of the claimed node. */
bool region_is_valid_for(const opd_region *region, const struct node *claimed);

#endif

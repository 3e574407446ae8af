/* What a plan may use, and the storages that this opens to its tensors. */
#ifndef PLAN_POLICY_H
#define PLAN_POLICY_H

#include "daemon/engine/graph/graph.h"

/* Zeroed, it allows every kernel of the CPU, in the model's own dtypes. */
struct policy {
    const struct plugin *plugin; /* only this one's kernels; NULL for all */
    uint32_t excluded;           /* none with one of these OPD_KERNEL_ flags */
    bool small_weights;          /* memory is short */
    bool exhaustive;             /* list even those that another beats */
    const struct device *device; /* or NULL */
    opd_dtype narrow;            /* what float32 values may be held in too, or OPD_DTYPE_NONE */
    uint32_t options;            /* OPD_CALL_ */
};

/* A storage is how a tensor is held, its layout apart: a sum of these. Sets of them are bit masks.
 */
enum {
    STORAGE_PLAIN = 0, /* in host memory, in the value's dtype */
    STORAGE_NARROW = 1,
    STORAGE_DEVICE = 2,
    STORAGE_COUNT = 4
};

static inline bool policy_has_storages(const struct policy *policy)
{
    return policy->device || policy->narrow;
}

static inline bool policy_has_storage(const struct policy *policy, const opd_value *value,
                                      unsigned storage)
{
    return (!(storage & STORAGE_DEVICE) || policy->device) &&
           (!(storage & STORAGE_NARROW) || (policy->narrow && value->dtype == OPD_FLOAT32));
}

static inline size_t storage_bytes(const struct value *value, unsigned storage)
{
    return value_bytes(value) / (storage & STORAGE_NARROW ? 2 : 1);
}

#endif

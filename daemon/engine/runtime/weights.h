/* The weights that the plans of one model share and count references to. One is either a kernel's
 * packing, or a constant that kernels read as it is, once it is laid out, rounded and uploaded.
 *
 * Large ones lie in the cache of files if they can. Whoever acquires or releases holds the model's
 * lock. */
#ifndef ENGINE_RUNTIME_WEIGHTS_H
#define ENGINE_RUNTIME_WEIGHTS_H

#include "daemon/engine/plan/plan.h"
#include "daemon/engine/runtime/weight_cache.h"

struct weight;

/* Those of one model. */
struct weights {
    struct map by_key;
    struct weight_cache *cache; /* or NULL */
    bool resident;              /* those acquired now stay mapped in while the worker is idle */
    size_t private_bytes;       /* in host memory */
    size_t shared_bytes;        /* in the cache */
};

/* Finds or prepares the packing of a call whose packed inputs are all constants. `tensors` are the
 * call's inputs, writable. A kernel without `prepare` gets an empty one, for its lock. */
opd_status weight_acquire_packing(struct weights *weights, opd_call *call, opd_tensor *tensors,
                                  struct weight **weight, opd_error *error);

/* Finds or makes the elements of a constant slot. Adds what it allocates to *bytes. */
opd_status weight_acquire_constant(struct weights *weights, const struct plan_problem *problem,
                                   const struct plan_slot *slot, struct weight **weight,
                                   size_t *bytes, opd_error *error);

/* Takes NULL. */
void weight_release(struct weights *weights, struct weight *weight);

void *weight_data(const struct weight *weight);

/* Any thread calls these around bind, run and unbind on a packing. They do nothing if its kernel is
 * reentrant. */
void weight_lock(struct weight *packing);
void weight_unlock(struct weight *packing);

#endif

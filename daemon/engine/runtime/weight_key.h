/* The keys of weights in the cache of files. A key covers all that the bytes depend on, so a stale
 * file is never found. Call these under the model's lock.
 *
 * They return false for what is not worth a file: small weights, and those that the model does not
 * keep in a file itself, such as constants that were folded for one shape. */
#ifndef ENGINE_RUNTIME_WEIGHT_KEY_H
#define ENGINE_RUNTIME_WEIGHT_KEY_H

#include "daemon/engine/plan/plan.h"

/* Also false unless the kernel's packings are flat. */
bool weight_key_of_packing(struct digest *key, const opd_call *call);

bool weight_key_of_constant(struct digest *key, const struct plan_slot *slot);

#endif

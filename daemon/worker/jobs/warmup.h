/* The shapes that a model's settings name. */
#ifndef WORKER_WARMUP_H
#define WORKER_WARMUP_H

#include "daemon/worker/worker.h"

/* For a model that is loaded and not yet served. Checks `max_shape` against its inputs, then plans
 * and runs each of `warmup_shapes`. Those plans are never evicted. */
opd_status warmup_apply(struct worker *worker, struct model *model, const msgpack_object *settings,
                        opd_error *error);

#endif

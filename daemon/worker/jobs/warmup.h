/* The shapes that a model's settings name. */
#ifndef WORKER_JOBS_WARMUP_H
#define WORKER_JOBS_WARMUP_H

#include "daemon/worker/jobs/worker.h"

/* For a model that is loaded and not yet served. Checks `max_shape` against its inputs, then plans
 * and runs each of `warmup_shapes`. Those plans are never evicted. */
opd_status warmup_apply(struct worker_process *worker, struct model *model,
                        const msgpack_object *settings, opd_error *error);

#endif

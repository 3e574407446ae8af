/* Which workers could hold a model, and why none can. */
#ifndef SERVER_WORKERS_CANDIDATES_H
#define SERVER_WORKERS_CANDIDATES_H

#include "daemon/server/workers/worker_pool.h"

/* The sets of workers, among those that serve, that are... */
struct placement_candidates {
    uint64_t fit;      /* of the model's device */
    uint64_t possible; /* fit and expected, and have the model or may yet load it */
    uint64_t local;
    uint64_t accelerated;
    uint64_t near; /* local, and up or about to be for the first time */
};

struct placement_candidates placement_candidates(const struct worker_pool *pool,
                                                 const struct served_model *model);

/* The set of workers that could not load the model. */
uint64_t placement_failed_workers(const struct served_model *model);

/* Whether a worker has the model, or may yet load it. */
bool placement_may_hold(const struct worker *worker, const struct served_model *model);

/* Whether workers should have the model. They keep one that is cooling down. */
bool placement_is_active(const struct served_model *model);

/* Fails unless a worker is up or expected that has the device and may have the model. Either may be
 * NULL for any. */
opd_status placement_check(const struct worker_pool *pool, const struct served_model *model,
                           const char *device, opd_error *error);

#endif

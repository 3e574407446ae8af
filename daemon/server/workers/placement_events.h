/* What loads, unloads and crashes that workers report mean for a model: retries, refusals and
 * cool-downs. */
#ifndef SERVER_WORKERS_PLACEMENT_EVENTS_H
#define SERVER_WORKERS_PLACEMENT_EVENTS_H

#include "daemon/server/workers/placement.h"

/* For workers whose owner is a placer. */
extern const struct worker_events placement_events;

/* A worker no longer counts as having any model. If it is down, its loads end. */
void placement_forget(struct worker *worker);

#endif

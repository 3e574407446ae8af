/* Replaces the local workers one by one, so that they read the plugins again.
 *
 * A successor starts beside its worker and loads the models, and only then takes its place. If it
 * cannot do all that the worker does, the rollout ends and the old workers stay. */
#ifndef SERVER_WORKERS_ROLLOUT_H
#define SERVER_WORKERS_ROLLOUT_H

#include "daemon/server/workers/placement.h"

/* Zeroed but for `placer`, it is at rest. */
struct rollout {
    struct placer *placer;
    bool running;
    struct worker *outgoing; /* dismissed, and not yet ended; or NULL */
    opd_error error;         /* of the last; its status is OPD_OK unless that gave up */
};

/* During a rollout, this has the workers replaced once more. */
void rollout_begin(struct rollout *rollout);

/* Takes the next step. True if that was the last. */
bool rollout_tend(struct rollout *rollout);

#endif

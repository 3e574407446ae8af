/* Replaces the local workers one by one, so that they read the plugins again.
 *
 * A successor starts beside its worker and loads the models, and only then takes its place. If it
 * cannot do all that the worker does, the rollout ends and the old workers stay. */
#ifndef SERVER_WORKERS_ROLLOUT_H
#define SERVER_WORKERS_ROLLOUT_H

#include <opd/types.h>

struct supervisor;

/* A zeroed rollout is at rest. */
struct rollout {
    bool running;
    int64_t generation;       /* rollouts begun; a worker that started before the last is stale */
    struct worker *successor; /* or NULL */
    struct worker *leaver;    /* dismissed, and not yet ended; or NULL */
    opd_error error;          /* of the last; its status is OPD_OK unless that gave up */
};

/* During a rollout, this has the workers replaced once more. */
void rollout_begin(struct supervisor *supervisor);
void rollout_tend(struct supervisor *supervisor);

#endif

/* Runs the workers as a whole: starts them, and has jobs dispatched to them. When something has
 * changed, it also runs the placement of models and the rollout of new workers. */
#ifndef SERVER_WORKERS_SUPERVISOR_H
#define SERVER_WORKERS_SUPERVISOR_H

#include "daemon/server/workers/rollout.h"

struct supervisor_events {
    void (*load_ended)(void *context, struct served_model *model); /* it may fail the model */
    void (*reviewed)(void *context); /* workers or models may have changed */
    void (*rolled_out)(void *context);
};

struct supervisor {
    struct worker_pool pool;
    struct placer placer;
    struct rollout rollout;
    const struct supervisor_events *events;
    void *context;

    uint64_t reviewed_changes; /* the pool's, when the last review began */
    int64_t faded_ns;          /* when the workers' loads last faded */
    int64_t alarm_ns;
    uv_timer_t alarm;
};

/* Call supervisor_stop() and, after the loop has ended, supervisor_fini() whatever the result. A
 * zeroed supervisor takes both too. */
opd_status supervisor_start(struct supervisor *supervisor, struct models *models,
                            struct state_folder *state, const struct supervisor_events *events,
                            void *context, opd_error *error);
void supervisor_fini(struct supervisor *supervisor);

/* Asks the workers to exit. No dispatch may follow. */
void supervisor_stop(struct supervisor *supervisor);
void supervisor_kill(struct supervisor *supervisor);

/* Gives every worker what it can take. Fails if none has ever started, and none can. */
opd_status supervisor_dispatch(struct supervisor *supervisor, opd_error *error);

#endif

/* Gives working memory back to the system once the worker has answered nothing for some seconds.
 * Its thread then sleeps until there has been work again. */
#ifndef WORKER_IDLE_TRIM_H
#define WORKER_IDLE_TRIM_H

#include "daemon/engine/runtime/engine.h"
#include "daemon/worker/job_message.h"

struct idle_trim {
    struct engine *engine;
    const struct shared_ranges *shared;
    pthread_t thread;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    int64_t due_ns; /* 0 if there has been no work since the last time */
    bool stopping;
};

opd_status idle_trim_start(struct idle_trim *trim, struct engine *engine,
                           const struct shared_ranges *shared, opd_error *error);
void idle_trim_stop(struct idle_trim *trim);

/* After each piece of work, on any thread. */
void idle_trim_postpone(struct idle_trim *trim);

#endif

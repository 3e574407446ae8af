/* What every worker and its link need of the daemon. */
#ifndef SERVER_WORKERS_WORKER_CONTEXT_H
#define SERVER_WORKERS_WORKER_CONTEXT_H

#include "daemon/link/quarantine.h"
#include "daemon/server/core/state_folder.h"
#include "daemon/server/scheduler/scheduler_state.h"

struct worker_context {
    const struct config *config;
    uv_loop_t *loop;
    struct state_folder *state;
    struct memory_budget *memory;
    struct scheduler *scheduler;

    struct quarantine quarantine; /* plugins that ended a worker's start */
    int64_t generation;           /* of the plugins: the number of reloads */
};

#endif

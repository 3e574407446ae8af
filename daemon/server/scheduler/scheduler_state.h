/* What all calls share: their memory, their queues and their counters. */
#ifndef SERVER_SCHEDULER_SCHEDULER_STATE_H
#define SERVER_SCHEDULER_SCHEDULER_STATE_H

#include <uv.h>

#include "daemon/server/core/memory_budget.h"
#include "daemon/server/core/redaction.h"
#include "daemon/server/scheduler/batcher.h"
#include "daemon/server/scheduler/circuit_breaker.h"

enum daemon_phase {
    PHASE_SERVING,
    PHASE_LEAVING,  /* it was told to stop, and is not ready although it still serves */
    PHASE_DRAINING, /* it takes no more work, and finishes what it took */
    PHASE_CLOSING,
};

struct scheduler {
    const struct config *config;
    uv_loop_t *loop;
    struct memory_budget *memory;
    const struct redaction *redaction;

    enum daemon_phase phase; /* the owner sets it */
    size_t open_calls;       /* submitted and not answered */
    int64_t tunings;         /* tune jobs answered so far */
    struct batcher batcher;
    struct counter_table counters;
    struct queue operators; /* of run_op */
    struct operator_breakers operator_breakers;
};

/* The owner has set the first group, and zeroed the rest. */
void scheduler_init(struct scheduler *scheduler);
void scheduler_fini(struct scheduler *scheduler);

#endif

#include "daemon/server/scheduler/scheduler_state.h"

void scheduler_init(struct scheduler *scheduler)
{
    batcher_init(&scheduler->batcher);
    counter_table_init(&scheduler->counters);
    queue_init(&scheduler->operators, &scheduler->batcher);
    scheduler->operators.max_length = scheduler->config->max_queue;
    scheduler->operators.counters = &scheduler->counters.run_op;
}

void scheduler_fini(struct scheduler *scheduler)
{
    counter_table_fini(&scheduler->counters);
}

#include "daemon/server/workers/worker_pool.h"

#include "daemon/base/size.h"

struct worker *worker_pool_add(struct worker_pool *pool, enum worker_kind kind, const char *address,
                               unsigned id)
{
    unsigned slot = 0;

    while (slot < CONFIG_MAX_WORKERS && pool->slots[slot]) {
        slot++;
    }
    struct worker *worker =
        slot < CONFIG_MAX_WORKERS ? worker_new(&pool->shared, kind, address, id, slot) : NULL;
    if (worker) {
        worker->events = pool->events;
        worker->owner = pool->owner;
        pool->slots[slot] = worker;
        pool->slot_count = size_max(pool->slot_count, slot + 1);
        pool->shared.scheduler->batcher.devices[slot] = worker->hello.device;
    }
    return worker;
}

struct worker *worker_pool_from(const struct worker_pool *pool, size_t slot)
{
    while (slot < pool->slot_count && !pool->slots[slot]) {
        slot++;
    }
    return slot < pool->slot_count ? pool->slots[slot] : NULL;
}

void worker_pool_remove(struct worker_pool *pool, struct worker *worker)
{
    pool->slots[worker->slot] = NULL;
    pool->shared.scheduler->batcher.devices[worker->slot] = NULL;
    worker_free(worker);
}

void worker_pool_compare_plugins(struct worker_pool *pool, struct worker *worker)
{
    worker->same_plugins = 0; /* it is among the others too, and has operators after a hello */
    FOR_EACH_SLOT (other, pool) {
        other->same_plugins &= ~worker_bit(worker);
        if (hello_has_same_ops(&worker->hello, &other->hello)) {
            other->same_plugins |= worker_bit(worker);
            worker->same_plugins |= worker_bit(other);
        }
    }
}

bool worker_pool_has_worker(const struct worker_pool *pool)
{
    FOR_EACH_WORKER (worker, pool) {
        if (worker->phase == WORKER_UP) {
            return true;
        }
    }
    return false;
}

bool worker_pool_expects_local(const struct worker_pool *pool)
{
    FOR_EACH_WORKER (worker, pool) {
        if (worker->kind != WORKER_REMOTE && worker_is_expected(worker)) {
            return true;
        }
    }
    return false;
}

bool worker_pool_knows_ops(const struct worker_pool *pool)
{
    FOR_EACH_WORKER (worker, pool) {
        if (worker_is_new(worker)) {
            return false;
        }
    }
    return pool->has_served;
}

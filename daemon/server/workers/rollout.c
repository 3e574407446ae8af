#include "daemon/server/workers/rollout.h"

#include <inttypes.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/server/core/list.h"
#include "daemon/server/workers/candidates.h"
#include "daemon/server/workers/placement_events.h"

void rollout_begin(struct rollout *rollout)
{
    struct worker_pool *pool = rollout->placer->pool;

    rollout->running = true;
    pool->shared.generation++;
    rollout->error.status = OPD_OK;
    quarantine_clear(&pool->shared.quarantine);
    pool->shared.scheduler->operator_breakers = (struct operator_breakers){0};
    placement_retry_remote(rollout->placer);
    FOR_EACH_WORKER (worker, pool) {
        if (worker->phase == WORKER_DOWN) {
            worker->since_ns = clock_ns();
        }
    }
    pool->changes++;
}

static void dismiss(struct rollout *rollout, struct worker *worker)
{
    worker->dismissed = true;
    placement_forget(worker);
    rollout->outgoing = worker;
    rollout->placer->pool->successor = NULL;
}

/* The workers stay as if they were of `generation`. */
static void give_up(struct rollout *rollout, int64_t generation, const opd_error *cause)
{
    struct worker_pool *pool = rollout->placer->pool;

    log_error("the old workers stay, because %s", cause->message);
    if (generation == pool->shared.generation) {
        rollout->error = *cause;
    }
    FOR_EACH_WORKER (worker, pool) {
        worker->generation = worker->generation > generation ? worker->generation : generation;
    }
}

static opd_status check(const struct models *models, const struct worker *successor,
                        const struct worker *worker, opd_error *error)
{
    if (!worker_is_expected(successor)) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "a new one cannot start: %s",
                        successor->start_error.message);
    }
    FOR_EACH_IN_TAILQ (model, &models->all, link) {
        if (model->queue.workers & worker_bit(worker) && !placement_may_hold(successor, model)) {
            return OPD_FAIL(error, OPD_UNAVAILABLE,
                            "a new one cannot load model \"%s\" version %" PRId64 ": %s",
                            model->name, model->version, model->error.message);
        }
    }
    return OPD_OK;
}

static void promote(struct rollout *rollout, struct worker *successor, struct worker *worker)
{
    placement_inherit(successor, worker);
    successor->restarts = worker->restarts;
    successor->jobs = worker->jobs;
    successor->compute_us = worker->compute_us;
    successor->busy_ns = worker->busy_ns;
    rollout->placer->pool->workers[worker->id] = successor;
    dismiss(rollout, worker);
}

static void tend_successor(struct rollout *rollout, struct worker *successor)
{
    struct worker *worker = rollout->placer->pool->workers[successor->id];
    opd_error error;

    if (check(rollout->placer->models, successor, worker, &error) != OPD_OK) {
        give_up(rollout, successor->generation, &error);
        dismiss(rollout, successor);
    } else if (successor->phase == WORKER_UP &&
               (worker->phase != WORKER_UP ||
                (!worker_is_loading(successor) && !placement_next(successor)))) {
        promote(rollout, successor, worker);
    }
}

/* One that is down will start with the new plugins anyway. */
static struct worker *next_stale(const struct worker_pool *pool)
{
    FOR_EACH_WORKER (worker, pool) {
        if (worker->kind != WORKER_REMOTE && worker->link &&
            worker->generation < pool->shared.generation) {
            return worker;
        }
    }
    return NULL;
}

static void add_successor(struct rollout *rollout, const struct worker *worker)
{
    struct worker_pool *pool = rollout->placer->pool;
    opd_error error;

    pool->successor = worker_pool_add(pool, worker->kind, worker->address, worker->id);
    if (pool->successor) {
        pool->successor->thread_quota = worker->thread_quota;
        placement_admit(pool->successor);
    } else {
        opd_error_set(&error, OPD_UNAVAILABLE, "there is no room for a new one");
        give_up(rollout, pool->shared.generation, &error);
    }
    pool->changes++;
}

bool rollout_tend(struct rollout *rollout)
{
    struct worker_pool *pool = rollout->placer->pool;

    if (pool->successor) {
        tend_successor(rollout, pool->successor);
    }
    if (rollout->outgoing && rollout->outgoing->phase == WORKER_DOWN) {
        worker_pool_remove(pool, rollout->outgoing);
        rollout->outgoing = NULL;
    }
    if (!rollout->running || pool->successor || rollout->outgoing) {
        return false;
    }
    const struct worker *stale = next_stale(pool);
    if (!stale) {
        rollout->running = false;
        if (rollout->error.status == OPD_OK) {
            log_info("the workers are replaced");
        }

    } else if (stale->phase == WORKER_UP) {
        add_successor(rollout, stale);
    }
    return !stale;
}

#include "daemon/server/workers/supervisor.h"

#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/cpu.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/core/list.h"
#include "daemon/server/workers/candidates.h"
#include "daemon/server/workers/dispatch.h"
#include "daemon/server/workers/placement_events.h"
#include "daemon/server/workers/worker_lifecycle.h"

enum {
    HALF_LIFE_NS = 1000000000, /* of the work that counts as a worker's load */
};

/* A single operator is not worth the copies to a device, unless it asks for one. */
static void count_workers(struct worker_pool *pool)
{
    struct queue *operators = &pool->shared.scheduler->operators;
    uint64_t cpus = 0;

    pool->up = 0;
    FOR_EACH_WORKER (worker, pool) {
        pool->up |= worker->phase == WORKER_UP ? worker_bit(worker) : 0;
        if (worker_is_expected(worker) && strcmp(worker->hello.device, "cpu") == 0) {
            cpus |= worker_bit(worker);
        }
    }
    pool->has_served |= pool->up != 0;
    operators->workers = pool->up;
    operators->preferred = cpus;
}

/* Nothing is left waiting for a worker that does not come, or for the one that had its operator. */
static void fail_unservable(struct worker_pool *pool)
{
    struct batcher *batcher = &pool->shared.scheduler->batcher;
    opd_error error;

    FOR_EACH_IN_TAILQ (queue, &batcher->waiting, link) {
        FOR_EACH_IN_TAILQ (entry, &queue->entries, link) {
            struct rpc_call *call = call_of(entry);

            entry->excluded = 0;
            if (placement_check(pool, model_of(call->queue), call->request.device, &error) !=
                OPD_OK) {
                call_fail(call, &error);
            }
        }
    }
}

static void fade_loads(struct supervisor *supervisor, int64_t now_ns)
{
    size_t halvings = (size_t)((now_ns - supervisor->faded_ns) / HALF_LIFE_NS);

    for (size_t i = 0; halvings > 0 && i < supervisor->pool.count; i++) {
        supervisor->pool.workers[i]->busy_ns >>= size_min(halvings, 63);
        supervisor->faded_ns = now_ns;
    }
}

static void on_alarm(uv_timer_t *timer)
{
    /* The loop is awake, and dispatches before it sleeps again. */
    ((struct supervisor *)timer->data)->alarm_ns = INT64_MAX;
}

static bool has_news(const struct supervisor *supervisor)
{
    return supervisor->reviewed_changes != supervisor->pool.changes ||
           supervisor->placer.models->changed;
}

/* An alarm that is too early does no harm, so a job usually leaves it as it is. */
static void set_alarm(struct supervisor *supervisor, int64_t due_ns, int64_t now_ns)
{
    due_ns = time_min(due_ns, has_news(supervisor) ? now_ns : supervisor->placer.review_ns);
    FOR_EACH_SLOT (worker, &supervisor->pool) {
        due_ns = time_min(due_ns, worker_due_ns(worker, now_ns));
    }
    if (due_ns < supervisor->alarm_ns) {
        int64_t delay_ms = due_ns > now_ns ? (due_ns - now_ns) / NS_PER_MS + 1 : 0;

        supervisor->alarm_ns = due_ns;
        (void)uv_timer_start(&supervisor->alarm, on_alarm, (uint64_t)delay_ms, 0);
    }
}

static void review(struct supervisor *supervisor, int64_t now_ns)
{
    struct worker_pool *pool = &supervisor->pool;
    bool changed = supervisor->reviewed_changes != pool->changes;

    supervisor->reviewed_changes = pool->changes;
    supervisor->placer.models->changed = false;
    if (pool->shared.scheduler->phase < PHASE_DRAINING && rollout_tend(&supervisor->rollout)) {
        supervisor->events->rolled_out(supervisor->context);
    }
    count_workers(pool);
    placement_review(&supervisor->placer, now_ns);
    if (changed) {
        fail_unservable(pool);
    }
    /* Before loads start, so that second tries run alone. */
    (void)dispatch_jobs(pool, now_ns);
    placement_advance(&supervisor->placer, now_ns);
    supervisor->events->reviewed(supervisor->context);
}

opd_status supervisor_dispatch(struct supervisor *supervisor, opd_error *error)
{
    struct worker_pool *pool = &supervisor->pool;
    int64_t now_ns = clock_ns();

    FOR_EACH_SLOT (worker, pool) {
        worker_tend(worker, now_ns);
    }
    /* A remote worker may simply start later than opd. */
    if (!pool->has_served && pool->shared.config->remote_workers.count == 0 &&
        !worker_pool_expects_local(pool)) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "no worker could start");
    }
    fade_loads(supervisor, now_ns);
    if (has_news(supervisor) || supervisor->placer.awaits_job ||
        now_ns >= supervisor->placer.review_ns) {
        review(supervisor, now_ns);
    }
    set_alarm(supervisor, dispatch_jobs(pool, clock_ns()), now_ns);
    return OPD_OK;
}

static bool add_workers(struct worker_pool *pool, enum worker_kind kind, size_t count,
                        const char *const *addresses)
{
    for (size_t i = 0; i < count; i++) {
        struct worker *worker =
            worker_pool_add(pool, kind, addresses ? addresses[i] : NULL, (unsigned)pool->count);

        if (!worker) {
            return false;
        }
        pool->workers[pool->count++] = worker;
    }
    return true;
}

/* Local workers of both kinds get equal parts, and the first ones what is left over. */
static void share_cores(struct worker_pool *pool, const struct config *config)
{
    size_t local = config->workers + config->gpus.count;
    size_t cores = cpu_budget();
    size_t total = 0;

    for (size_t i = 0; i < local; i++) {
        size_t share = size_max(1, cores / local + (i < cores % local));

        pool->workers[i]->thread_quota = config->threads ? config->threads : share;
        total += pool->workers[i]->thread_quota;
    }
    if (total > cores) {
        log_warning("--workers, --gpu and --threads make %zu compute threads for %zu core%s, so "
                    "they will slow each other down",
                    total, cores, cores == 1 ? "" : "s");
    }
}

opd_status supervisor_start(struct supervisor *supervisor, struct models *models,
                            struct state_folder *state, const struct supervisor_events *events,
                            void *context, opd_error *error)
{
    struct scheduler *scheduler = models->scheduler;
    const struct config *config = scheduler->config;
    struct worker_pool *pool = &supervisor->pool;

    *supervisor = (struct supervisor){
        .pool = {.shared = {config, scheduler->loop, state, scheduler->memory, scheduler,
                            .generation = 0},
                 .events = &placement_events,
                 .owner = &supervisor->placer},
        .placer = {.pool = pool,
                   .models = models,
                   .load_ended = events->load_ended,
                   .context = context},
        .rollout.placer = &supervisor->placer,
        .events = events,
        .context = context,
        .alarm_ns = INT64_MAX,
    };
    (void)uv_timer_init(scheduler->loop, &supervisor->alarm);
    supervisor->alarm.data = supervisor;
    if (!add_workers(pool, WORKER_CPU, config->workers, NULL) ||
        !add_workers(pool, WORKER_GPU, config->gpus.count, config->gpus.items) ||
        !add_workers(pool, WORKER_REMOTE, config->remote_workers.count,
                     config->remote_workers.items)) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "out of memory");
    }
    share_cores(pool, config);
    return OPD_OK;
}

void supervisor_stop(struct supervisor *supervisor)
{
    if (supervisor->events) {
        uv_close((uv_handle_t *)&supervisor->alarm, NULL);
    }
    FOR_EACH_SLOT (worker, &supervisor->pool) {
        worker_end(worker);
    }
}

void supervisor_kill(struct supervisor *supervisor)
{
    FOR_EACH_SLOT (worker, &supervisor->pool) {
        if (worker->link) {
            link_kill(worker->link);
        }
    }
}

void supervisor_fini(struct supervisor *supervisor)
{
    FOR_EACH_SLOT (worker, &supervisor->pool) {
        worker_free(worker);
    }
    quarantine_clear(&supervisor->pool.shared.quarantine);
}

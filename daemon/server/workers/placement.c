#include "daemon/server/workers/placement.h"

#include <inttypes.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/server/workers/candidates.h"
#include "daemon/server/workers/worker_send.h"

enum {
    /* No job starts for so long beside a load that crashed ambiguously; the next time, none does.
     */
    QUIET_NS = 1000000000,
};

static bool is_running(const struct worker *worker, const struct served_model *model)
{
    FOR_EACH_JOB (job, worker) {
        if (job->queue == &model->queue) {
            return true;
        }
    }
    return false;
}

static bool is_in_use(const struct placer *placer, const struct served_model *model)
{
    FOR_EACH_SLOT (worker, placer->pool) {
        if (is_running(worker, model)) {
            return true;
        }
    }
    return model->queue.length > 0;
}

/* A dismissed worker counts as no holder, but may still owe the answer to an unload. */
static bool is_on_a_worker(const struct placer *placer, const struct served_model *model)
{
    FOR_EACH_SLOT (worker, placer->pool) {
        if (worker->unload.model == model) {
            return true;
        }
    }
    return model->placement.holders || model->placement.loaders;
}

static bool is_wanted(const struct served_model *model)
{
    return !model->retired || model->queue.length > 0;
}

static void remove_snapshot(const struct placer *placer, struct served_model *model)
{
    state_discard_snapshot(placer->pool->shared.state, placer->pool->shared.loop,
                           model->queue.model_id);
    model->placement.has_snapshot = false;
}

/* Reviewing. */

static void fail(struct placer *placer, struct served_model *model,
                 const struct placement_candidates *candidates)
{
    opd_error error = model->error;

    if (!(candidates->fit & placement_failed_workers(model))) {
        const char *device = model->settings.device;

        (void)placement_check(placer->pool, NULL, device[0] ? device : NULL, &error);
    }
    model->placement.cool_until_ns = 0;
    model_fail(model, &error);
    (void)model_refusal(model, &error);
    queue_fail(&model->queue, &error);
    /* Otherwise a worker that is away may yet load it, or one that tries again. */
    if (!(candidates->fit & ~placement_failed_workers(model)) && !model->placement.loaders &&
        !model->placement.retry_ns) {
        remove_snapshot(placer, model);
    }
}

static void revive(struct served_model *model, int64_t now_ns)
{
    model->state = MODEL_LOADING;
    model->created_ns = now_ns;
    model->placement.has_loaded = false;
}

/* Whether a time has come. If it is yet to, there is a review then. 0 is never. */
static bool is_due(struct placer *placer, int64_t due_ns, int64_t now_ns)
{
    if (due_ns > now_ns && due_ns < placer->review_ns) {
        placer->review_ns = due_ns;
    }
    return due_ns != 0 && due_ns <= now_ns;
}

static void end_cool_down(struct served_model *model)
{
    log_info("model \"%s\" version %" PRId64 " has cooled down", model->name, model->version);
    model->placement.cool_until_ns = 0;
    model->state = MODEL_READY;
}

static uint64_t hosts_of(const struct placer *placer, const struct served_model *model)
{
    uint64_t hosts = 0;

    if (!placement_is_active(model) || (model->retired && !model->residency.in_use)) {
        return 0;
    }
    FOR_EACH_SLOT (worker, placer->pool) {
        hosts |= worker_is_expected(worker) && placement_may_hold(worker, model)
                     ? worker_bit(worker)
                     : 0;
    }
    return hosts & placer->residency.local;
}

static void review(struct placer *placer, struct served_model *model, int64_t now_ns)
{
    struct model_placement *placement = &model->placement;

    if (model->settings.pipeline) {
        return;
    }
    if (is_due(placer, placement->cool_until_ns, now_ns)) {
        end_cool_down(model);
    }
    if (is_due(placer, placement->retry_ns, now_ns)) {
        placement->retry_ns = 0;
        placement->refused = 0;
    }
    struct placement_candidates candidates = placement_candidates(placer->pool, model);
    if (placement_is_active(model) && is_wanted(model) && !candidates.possible &&
        !model->placement.loaders) {
        fail(placer, model, &candidates);
    } else if (!placement_is_active(model) && !model->retired &&
               candidates.possible & placer->pool->up) {
        revive(model, now_ns);
    }
    model->residency.in_use = is_in_use(placer, model);
    model->residency.hosts = hosts_of(placer, model);
}

/* An evicted model starts no more jobs on local workers, so that it can leave them. */
static void open_queue(const struct placer *placer, struct served_model *model)
{
    struct placement_candidates candidates = placement_candidates(placer->pool, model);
    uint64_t open = candidates.fit & (model->residency.admitted ? UINT64_MAX : ~candidates.local);

    model->queue.workers = model->has_bad_files ? 0 : model->placement.holders & open;
    model->queue.preferred = model->queue.workers & candidates.accelerated;
}

static uint64_t local_workers(const struct worker_pool *pool)
{
    uint64_t local = 0;

    FOR_EACH_SLOT (worker, pool) {
        local |= worker->kind != WORKER_REMOTE && !worker->dismissed ? worker_bit(worker) : 0;
    }
    return local;
}

void placement_review(struct placer *placer, int64_t now_ns)
{
    struct models *models = placer->models;

    placer->awaits_job = false;
    placer->review_ns = INT64_MAX;
    placer->residency.models = models;
    placer->residency.local = local_workers(placer->pool);

    FOR_EACH_IN_TAILQ (model, &models->alive, alive_link) {
        if (model->retired && !is_on_a_worker(placer, model) && !is_in_use(placer, model)) {
            remove_snapshot(placer, model);
            models_remove(models, model);
            continue;
        }
        review(placer, model, now_ns);
        /* The end of its last request is no event here. */
        placer->awaits_job |= model->retired;
    }
    placer->review_ns = time_min(placer->review_ns, residency_review(&placer->residency, now_ns));
    placer->awaits_job |= placer->residency.awaits_job;
    FOR_EACH_IN_TAILQ (model, &models->alive, alive_link) {
        open_queue(placer, model);
    }
}

/* Advancing. */

static bool should_load(const struct worker *worker, const struct served_model *model)
{
    const struct placer *placer = placer_of(worker);
    const struct model_placement *placement = &model->placement;

    if (!placement_is_active(model) || placement->holders & worker_bit(worker) ||
        !placement_may_hold(worker, model) || !is_wanted(model) ||
        (worker->kind != WORKER_REMOTE && !model->residency.admitted)) {
        return false;
    }
    if (placement->loaders & worker_bit(worker)) {
        return false;
    }
    if (!placement->has_loaded && (placement->loaders || worker == placer->pool->successor)) {
        return false;
    }
    if (worker->kind == WORKER_REMOTE && !placement->has_loaded) {
        struct placement_candidates candidates = placement_candidates(placer->pool, model);

        return !(candidates.possible & candidates.local);
    }
    return true;
}

/* First those that requests wait for, then those that are known to load. */
struct served_model *placement_next(const struct worker *worker)
{
    struct served_model *next = NULL;

    FOR_EACH_IN_TAILQ (model, &placer_of(worker)->models->alive, alive_link) {
        if (!should_load(worker, model)) {
            continue;
        }
        if (model->queue.length > 0) {
            return model;
        }
        next = !next || (model->placement.has_loaded && !next->placement.has_loaded) ? model : next;
    }
    return next;
}

static bool has_second_try(const struct worker *worker)
{
    FOR_EACH_JOB (job, worker) {
        if (job->calls[0]->crashes > 0) {
            return true;
        }
    }
    return false;
}

/* A request's second try, and a load after an ambiguous crash, start beside nothing else. */
static void start_load(struct worker *worker, int64_t now_ns)
{
    struct served_model *model = placement_next(worker);

    if (model && worker->kind != WORKER_REMOTE &&
        !residency_has_room(&placer_of(worker)->residency, model)) {
        model = NULL;
    }
    unsigned ambiguous_crashes = model ? model->placement.ambiguous_crashes : 0;

    if (ambiguous_crashes > 0 && worker_is_loading(worker)) {
        return;
    }
    worker->quiet_until_ns = ambiguous_crashes > 0 ? INT64_MAX : 0;
    if (!model) {
        return;
    }
    if (worker->job_count > 0 && (ambiguous_crashes > 0 || has_second_try(worker))) {
        placer_of(worker)->awaits_job = true;
        return;
    }
    if (ambiguous_crashes == 1) {
        worker->quiet_until_ns = now_ns + QUIET_NS;
    }
    /* Somebody may have deleted it, and then the next one has to be checked too. */
    model->placement.has_snapshot &=
        state_has_snapshot(worker->shared->state, model->queue.model_id);
    model->placement.loaders |= worker_bit(worker);
    worker_load(worker, model);
}

static bool should_unload(const struct worker *worker, const struct served_model *model)
{
    if (worker->kind == WORKER_REMOTE) {
        return model->retired && !is_in_use(placer_of(worker), model);
    }
    return !model->residency.admitted && !is_running(worker, model);
}

static void start_unload(struct worker *worker)
{
    FOR_EACH_IN_TAILQ (model, &placer_of(worker)->models->alive, alive_link) {
        if (model->placement.holders & worker_bit(worker) && should_unload(worker, model)) {
            worker_unload(worker, model);
            return;
        }
    }
}

/* It waits for an accelerator, where its requests are meant to go. If it takes over traffic, it
 * also waits for the local workers that are loading it, so that capacity does not drop. */
static bool is_warm(const struct placer *placer, const struct served_model *model)
{
    if (model->state != MODEL_LOADING || model->retired || !model->queue.workers) {
        return false;
    }
    struct placement_candidates candidates = placement_candidates(placer->pool, model);
    if (candidates.possible & candidates.accelerated & candidates.near &&
        !(model->queue.workers & candidates.accelerated)) {
        return false;
    }
    return !(model->placement.loaders & candidates.local) ||
           !models_serve(placer->models, model->name);
}

void placement_advance(struct placer *placer, int64_t now_ns)
{
    FOR_EACH_SLOT (worker, placer->pool) {
        if (worker->phase != WORKER_UP || worker->dismissed) {
            continue;
        }
        if (!worker->unload.model) {
            start_unload(worker);
        }
        if (worker_next_load_ns(worker) <= now_ns) {
            start_load(worker, now_ns);
        }
        (void)is_due(placer, worker_next_load_ns(worker), now_ns);
    }
    FOR_EACH_IN_TAILQ (model, &placer->models->alive, alive_link) {
        if (is_warm(placer, model)) {
            models_publish(placer->models, model);
        }
    }
}

/* Rollouts. */

void placement_admit(const struct worker *successor)
{
    FOR_EACH_IN_TAILQ (model, &placer_of(successor)->models->alive, alive_link) {
        model->placement.crashed &= ~worker_bit(successor);
        model->placement.refused &= ~worker_bit(successor);
    }
}

void placement_inherit(const struct worker *successor, const struct worker *worker)
{
    FOR_EACH_IN_TAILQ (model, &placer_of(worker)->models->alive, alive_link) {
        if (!placement_is_active(model) && placement_failed_workers(model) & worker_bit(worker)) {
            model->placement.refused |= worker_bit(successor);
        }
    }
}

void placement_retry_remote(struct placer *placer)
{
    uint64_t remote = 0;

    FOR_EACH_WORKER (worker, placer->pool) {
        remote |= worker->kind == WORKER_REMOTE ? worker_bit(worker) : 0;
    }
    FOR_EACH_IN_TAILQ (model, &placer->models->alive, alive_link) {
        if (model->state == MODEL_READY) {
            model->placement.refused &= ~remote;
            model->placement.crashed &= ~remote;
        }
    }
}

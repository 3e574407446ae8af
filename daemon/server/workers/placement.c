#include "daemon/server/workers/placement.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/core/list.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/text.h"

enum {
    MAX_KILLS = 3,
    FIRST_RETRY_MS = 500,
    /* No job starts for so long beside a load that crashed ambiguously; the next time, none at all.
     */
    QUIET_NS = 1000000000,
};

/* The sets of workers, among those that serve, that are... */
struct candidates {
    uint64_t fit;      /* of the model's device */
    uint64_t possible; /* fit and expected, and have the model or may yet load it */
    uint64_t local;
    uint64_t accelerated;
    uint64_t near; /* local, and up or about to be for the first time */
};

static struct placer *placer_of(const struct worker *worker)
{
    return worker->owner;
}

static uint64_t failed_workers(const struct served_model *model)
{
    return model->has_bad_files ? UINT64_MAX : model->placement.refused | model->placement.crashed;
}

bool placement_may_hold(const struct worker *worker, const struct served_model *model)
{
    return worker_has_device(worker, model->settings.device) &&
           !(failed_workers(model) & worker_bit(worker));
}

static struct candidates candidates_of(const struct placer *placer,
                                       const struct served_model *model)
{
    struct candidates candidates = {0};

    FOR_EACH_WORKER (worker, placer->pool) {
        bool local = worker->kind != WORKER_REMOTE;
        uint64_t bit = worker_bit(worker);

        candidates.fit |= worker_has_device(worker, model->settings.device) ? bit : 0;
        candidates.possible |=
            worker_is_expected(worker) && placement_may_hold(worker, model) ? bit : 0;
        candidates.local |= local ? bit : 0;
        candidates.accelerated |= worker_has_accelerator(worker) ? bit : 0;
        candidates.near |= local && (worker->phase == WORKER_UP || worker_is_new(worker)) ? bit : 0;
    }
    return candidates;
}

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

/* Whether workers should have it. They keep one that is cooling down. */
static bool is_active(const struct served_model *model)
{
    return model->state != MODEL_FAILED || model->placement.cool_until_ns != 0;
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

/* Why nobody is left for a request. `absent` is a worker that would do if it could start. */
static opd_status explain(const struct served_model *model, const char *device,
                          const struct worker *absent, bool exists, opd_error *error)
{
    if (absent) {
        opd_error_set(error, OPD_UNAVAILABLE, "no worker ");
        if (device) {
            error_append(error, "with the device \"%s\" ", device);
        }
        error_append(error, "is able to start: %s", absent->start_error.message);
        return OPD_UNAVAILABLE;
    }
    if (!exists || !model) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "no worker has the device \"%s\"", device);
    }
    if (device && model->settings.device[0] && strcmp(device, model->settings.device) != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE,
                        "the settings of model \"%s\" put it on the device \"%s\", not \"%s\"",
                        model->name, model->settings.device, device);
    }
    opd_error_set(error, OPD_UNAVAILABLE, "model \"%s\" version %" PRId64 " failed to load",
                  model->name, model->version);
    if (device) {
        error_append(error, " on the device \"%s\"", device);
    }
    error_append(error, ": %s", model->error.message);
    return OPD_UNAVAILABLE;
}

opd_status placement_check(const struct worker_pool *pool, const struct served_model *model,
                           const char *device, opd_error *error)
{
    const struct worker *absent = NULL;
    bool exists = false;

    FOR_EACH_WORKER (worker, pool) {
        if (!worker_has_device(worker, device)) {
            continue;
        }
        exists = true;
        if (model && !placement_may_hold(worker, model)) {
            continue;
        }
        if (worker_is_expected(worker)) {
            return OPD_OK;
        }
        absent = absent ? absent : worker;
    }
    return explain(model, device, absent, exists, error);
}

/* Reviewing. */

static void fail(struct placer *placer, struct served_model *model,
                 const struct candidates *candidates)
{
    opd_error error = model->error;

    if (!(candidates->fit & failed_workers(model))) {
        const char *device = model->settings.device;

        (void)placement_check(placer->pool, NULL, device[0] ? device : NULL, &error);
    }
    model->placement.cool_until_ns = 0;
    model_fail(model, &error);
    (void)model_refusal(model, &error);
    queue_fail(&model->queue, &error);
    /* Otherwise a worker that is away may yet load it, or one that tries again. */
    if (!(candidates->fit & ~failed_workers(model)) && !model->placement.loaders &&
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

    if (!is_active(model) || (model->retired && !model->residency.in_use)) {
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

    if (is_due(placer, placement->cool_until_ns, now_ns)) {
        end_cool_down(model);
    }
    if (is_due(placer, placement->retry_ns, now_ns)) {
        placement->retry_ns = 0;
        placement->refused = 0;
    }
    struct candidates candidates = candidates_of(placer, model);
    if (is_active(model) && is_wanted(model) && !candidates.possible && !model->placement.loaders) {
        fail(placer, model, &candidates);
    } else if (!is_active(model) && !model->retired && candidates.possible & placer->pool->up) {
        revive(model, now_ns);
    }
    model->residency.in_use = is_in_use(placer, model);
    model->residency.hosts = hosts_of(placer, model);
}

/* An evicted model starts no more jobs on local workers, so that it can leave them. */
static void open_queue(const struct placer *placer, struct served_model *model)
{
    struct candidates candidates = candidates_of(placer, model);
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

    if (!is_active(model) || placement->holders & worker_bit(worker) ||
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
        struct candidates candidates = candidates_of(placer, model);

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
    struct candidates candidates = candidates_of(placer, model);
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

/* What workers report. */

static void end_load(struct worker *worker, struct served_model *model)
{
    model->placement.loaders &= ~worker_bit(worker);
    placer_of(worker)->load_ended(placer_of(worker)->context, model);
    placer_of(worker)->pool->changes++;
}

/* The workers that a failed load speaks for. While nobody has the model, they are all that would
 * fare the same: the local ones with that device. */
static uint64_t alike_workers(const struct worker *worker, const struct served_model *model)
{
    const struct placer *placer = placer_of(worker);
    uint64_t set = worker_bit(worker);

    if (model->queue.workers || worker->kind == WORKER_REMOTE ||
        worker == placer->pool->successor) {
        return set;
    }
    FOR_EACH_WORKER (other, placer->pool) {
        bool alike =
            other->kind != WORKER_REMOTE && strcmp(other->hello.device, worker->hello.device) == 0;

        set |= alike ? worker_bit(other) : 0;
    }
    return set & ~model->placement.holders;
}

static void refuse(struct worker *worker, struct served_model *model, uint64_t *set,
                   const opd_error *cause)
{
    *set |= alike_workers(worker, model);
    if (model->state != MODEL_FAILED && !model->has_bad_files) {
        model->error = *cause;
    }
    if (fault_may_pass(cause->status) && !model->has_bad_files) {
        size_t delay_ms =
            size_min((size_t)FIRST_RETRY_MS << size_min(model->placement.retries++, 16),
                     worker->shared->config->cool_down_ms);

        model->placement.retry_ns = clock_ns() + (int64_t)delay_ms * NS_PER_MS;
    }
    if (candidates_of(placer_of(worker), model).possible) {
        log_warning("worker %u cannot load model \"%s\" version %" PRId64 ": %s", worker->id,
                    model->name, model->version, cause->message);
    }
}

/* Returns whether that settles it. Otherwise the load has failed like any other. */
static bool survive_shortage(const struct worker *worker, struct served_model *model,
                             opd_error *error)
{
    struct placer *placer = placer_of(worker);
    struct model_placement *placement = &model->placement;

    /* One more copy of a model that is served is not worth another model's place. */
    if ((!placement->holders || worker == placer->pool->successor) &&
        residency_make_room(&placer->residency, model, clock_ns())) {
        return true;
    }
    if (!model->has_served) {
        model->residency.shared_bytes = 0; /* its retries evict nothing */
    }
    if (model->state != MODEL_READY || model->settings.pinned || placement->holders ||
        placement->loaders) {
        return false;
    }
    /* It stays ready, and its next request tries again. */
    placement->refused = 0;
    model->residency.admitted = false;
    (void)error_prefix(error,
                       "model \"%s\" version %" PRId64 " cannot be loaded now: ", model->name,
                       model->version);
    queue_fail(&model->queue, error);
    return true;
}

static size_t read_bytes(const msgpack_object *answer, const char *key)
{
    int64_t bytes = 0;

    return unpack_int(unpack_find(answer, key), &bytes) && bytes > 0 ? (size_t)bytes : 0;
}

static void on_loaded(struct worker *worker, struct served_model *model,
                      const msgpack_object *answer, opd_error *error)
{
    struct model_placement *placement = &model->placement;
    /* The formats that `describe` gives are those of the device that takes the requests. */
    bool describes = model->state == MODEL_LOADING && !model->has_served &&
                     (!model->queue.workers || worker_has_accelerator(worker));

    end_load(worker, model);
    if (worker->dismissed || (error->status == OPD_OVERLOADED && worker->kind != WORKER_REMOTE &&
                              survive_shortage(worker, model, error))) {
        return;
    }
    struct interface interface;
    if (error->status != OPD_OK ||
        (describes &&
         interface_unpack(&interface, unpack_find(answer, "interface"), model->zone, error))) {
        refuse(worker, model, &placement->refused, error);
        return;
    }
    if (describes) {
        model->interface = interface;
    }
    if (worker->kind != WORKER_REMOTE) {
        residency_end_load(model, read_bytes(answer, "private_bytes"),
                           read_bytes(answer, "shared_bytes"), clock_ns());
    }
    model->queue.counters->loads++;
    placement->holders |= worker_bit(worker);
    placement->refused &= ~worker_bit(worker);
    placement->crashed &= ~worker_bit(worker);
    placement->has_loaded = true;
    placement->retries = 0;
    placement->kills = 0;
    placement->ambiguous_crashes = 0;
}

static void on_job_answered(struct worker *worker, const struct job *job,
                            const msgpack_object *answer)
{
    struct served_model *model = model_of(job->queue);

    if (model && worker->kind != WORKER_REMOTE) {
        placer_of(worker)->models->changed |= residency_grow(
            model, read_bytes(answer, "private_bytes"), read_bytes(answer, "shared_bytes"));
    }
}

static void on_unloaded(struct worker *worker, struct served_model *model)
{
    model->placement.holders &= ~worker_bit(worker);
    placer_of(worker)->pool->changes++;
}

void placement_forget(struct worker *worker)
{
    uint64_t bit = worker_bit(worker);

    FOR_EACH_LOAD (load, worker) {
        if (worker->phase != WORKER_DOWN) {
            break;
        }
        end_load(worker, load->model);
        if (!load->model->placement.loaders) {
            state_remove_drafts(worker->shared->state, load->model->queue.model_id);
        }
    }
    FOR_EACH_IN_TAILQ (model, &placer_of(worker)->models->alive, alive_link) {
        struct model_placement *placement = &model->placement;

        /* If that was its last worker, those that could not load it have to try again. A remote
         * worker may come back with other plugins. */
        if (placement->holders == bit) {
            placement->refused = 0;
        } else if (is_active(model) || (worker->kind == WORKER_REMOTE && placement->has_snapshot)) {
            placement->refused &= ~bit;
        }
        placement->holders &= ~bit;
        model->queue.workers &= ~bit;
    }
    placer_of(worker)->pool->changes++;
}

static void on_load_crashed(struct worker *worker, struct served_model *model,
                            enum crash_cause cause, const char *how)
{
    struct model_placement *placement = &model->placement;
    opd_error error;

    opd_error_set(&error, OPD_WORKER_CRASHED, "the worker ended with %s while loading it", how);
    if (cause == CRASH_BY_LOAD) {
        refuse(worker, model, &placement->crashed, &error);
    } else if (cause == CRASH_AMBIGUOUS) {
        placement->ambiguous_crashes++;
    } else if (++placement->kills >= MAX_KILLS) {
        /* Kills alone never fail a model that has been loaded before. */
        placement->kills = 0;
        if (!placement->has_loaded || model->queue.workers) {
            refuse(worker, model, placement->has_loaded ? &placement->refused : &placement->crashed,
                   &error);
        }
    }
}

/* Fails the calls of an operator, or all for NULL. Those that were in a worker when it ended keep
 * their second try. */
static void fail_waiting(struct queue *queue, const char *op, const opd_error *error)
{
    FOR_EACH_IN_TAILQ (entry, &queue->entries, link) {
        if (call_of(entry)->crashes == 0 && (!op || strcmp(op, entry->request->op) == 0)) {
            call_fail(call_of(entry), error);
        }
    }
}

static void on_job_crashed(struct worker *worker, const struct job *job, const char *how)
{
    struct scheduler *scheduler = worker->shared->scheduler;
    struct served_model *model = model_of(job->queue);
    const char *op = job->calls[0]->request.op;
    struct fatal_job fatal = {job->charge.started_ns, clock_ns(), how,
                              scheduler->config->cool_down_ms};
    opd_error error;

    if (!model && operator_breakers_count(&scheduler->operator_breakers, op, &fatal, &error)) {
        fail_waiting(job->queue, op, &error);
    } else if (model && model->state == MODEL_READY &&
               breaker_count_crash(&model->placement.breaker, &fatal, &error)) {
        model->placement.cool_until_ns = fatal.ended_ns + (int64_t)fatal.cool_down_ms * NS_PER_MS;
        model_fail(model, &error);
        (void)model_refusal(model, &error);
        fail_waiting(job->queue, NULL, &error);
        placer_of(worker)->pool->changes++;
    }
}

static void on_came_up(struct worker *worker)
{
    worker_pool_compare_plugins(placer_of(worker)->pool, worker);
    placer_of(worker)->pool->changes++;
}

const struct worker_events placement_events = {
    .came_up = on_came_up,
    .loaded = on_loaded,
    .unloaded = on_unloaded,
    .job_answered = on_job_answered,
    .went_down = placement_forget,
    .load_crashed = on_load_crashed,
    .job_crashed = on_job_crashed,
};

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
        if (!is_active(model) && failed_workers(model) & worker_bit(worker)) {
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

#include "daemon/server/workers/placement_events.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/workers/candidates.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/text.h"

enum {
    MAX_KILLS = 3,
    FIRST_RETRY_MS = 500,
};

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
    if (placement_candidates(placer_of(worker)->pool, model).possible) {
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

static opd_status read_interface(const struct served_model *model, const msgpack_object *answer,
                                 struct interface *interface, opd_error *error)
{
    if (interface_unpack(interface, unpack_find(answer, "interface"), model->zone, error)) {
        return error->status;
    }
    return triton_ports_fit(settings_declared_ports(&model->settings), interface, error);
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
        (describes && read_interface(model, answer, &interface, error))) {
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
        } else if (placement_is_active(model) ||
                   (worker->kind == WORKER_REMOTE && placement->has_snapshot)) {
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

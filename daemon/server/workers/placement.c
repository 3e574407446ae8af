#include "daemon/server/workers/placement.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/server/calls/admission.h"
#include "daemon/server/server.h"
#include "proto/unpack.h"

#define FOR_EACH_ALIVE(model, supervisor)                                                          \
    TAILQ_FOREACH(model, &(supervisor)->server->models.alive, alive_link)

enum {
    MAX_KILLS = 3,
    QUIET_NS = 1000000000, /* for a suspect's load; if that does not settle it, all of the load */
};

/* The sets of workers, among those that serve, that are... */
struct homes {
    uint64_t fit;     /* of the model's device */
    uint64_t hopeful; /* fit and expected, and have the model or may yet load it */
    uint64_t local;
    uint64_t accelerated;
    uint64_t near; /* local, and up or about to be for the first time */
};

static uint64_t unwilling(const struct model *model)
{
    return model->standing.refusers | model->standing.victims;
}

bool placement_may_hold(const struct worker *worker, const struct model *model)
{
    return worker_has_device(worker, model->settings.device) &&
           !(unwilling(model) & worker_bit(worker));
}

static struct homes homes_of(const struct supervisor *supervisor, const struct model *model)
{
    struct homes homes = {0};

    for (size_t i = 0; i < supervisor->count; i++) {
        const struct worker *worker = supervisor->workers[i];
        bool local = worker->kind != WORKER_REMOTE;
        uint64_t bit = worker_bit(worker);

        homes.fit |= worker_has_device(worker, model->settings.device) ? bit : 0;
        homes.hopeful |= worker_is_expected(worker) && placement_may_hold(worker, model) ? bit : 0;
        homes.local |= local ? bit : 0;
        homes.accelerated |= worker_has_accelerator(worker) ? bit : 0;
        homes.near |= local && (worker->phase == WORKER_UP || worker_is_new(worker)) ? bit : 0;
    }
    return homes;
}

static bool is_in_use(const struct supervisor *supervisor, const struct model *model)
{
    for (size_t slot = 0; slot < supervisor->slot_count; slot++) {
        const struct worker *worker = supervisor->slots[slot];

        if (worker && worker->job.count > 0 && worker->job.lane == &model->lane) {
            return true;
        }
    }
    return model->lane.queue.length > 0;
}

/* A dismissed worker counts as no holder, but may still owe the answer to an unload. */
static bool is_in_hand(const struct supervisor *supervisor, const struct model *model)
{
    for (size_t slot = 0; slot < supervisor->slot_count; slot++) {
        if (supervisor->slots[slot] && supervisor->slots[slot]->unload.model == model) {
            return true;
        }
    }
    return model->standing.holders || model->standing.loaders;
}

/* Whether workers should have it. They keep one that is cooling down. */
static bool is_active(const struct model *model)
{
    return model->state != MODEL_FAILED || model->standing.cool_until_ns != 0;
}

static bool is_wanted(const struct model *model)
{
    return !model->retired || model->lane.queue.length > 0;
}

static void remove_snapshot(struct server *server, struct model *model)
{
    state_discard_snapshot(&server->state, &server->loop, model->lane.model_id);
    model->standing.has_snapshot = false;
}

/* Reviewing. */

static void fail(struct supervisor *supervisor, struct model *model, const struct homes *homes)
{
    opd_error error = model->error;

    if (!(homes->fit & unwilling(model))) {
        const char *device = model->settings.device;

        (void)supervisor_check(supervisor, NULL, device[0] ? device : NULL, &error);
    }
    model->standing.cool_until_ns = 0;
    model_fail(model, &error);
    (void)model_refusal(model, &error);
    queue_fail(&model->lane.queue, &error);
    /* Otherwise a worker that is away may yet load it. */
    if (!(homes->fit & ~unwilling(model)) && !model->standing.loaders) {
        remove_snapshot(supervisor->server, model);
    }
}

static void revive(struct model *model, int64_t now_ns)
{
    model->state = MODEL_LOADING;
    model->created_ns = now_ns;
    model->standing.proven = false;
}

static void cool(struct supervisor *supervisor, struct model *model, int64_t now_ns)
{
    int64_t until_ns = model->standing.cool_until_ns;

    if (now_ns < until_ns) {
        supervisor->review_ns = until_ns < supervisor->review_ns ? until_ns : supervisor->review_ns;
        return;
    }
    log_info("model \"%s\" version %" PRId64 " has cooled down", model->name, model->version);
    model->standing.cool_until_ns = 0;
    model->state = MODEL_READY;
}

static void review(struct supervisor *supervisor, struct model *model, int64_t now_ns)
{
    struct homes homes = homes_of(supervisor, model);
    struct queue *queue = &model->lane.queue;

    if (model->standing.cool_until_ns != 0) {
        cool(supervisor, model, now_ns);
    }
    if (is_active(model) && is_wanted(model) && !homes.hopeful && !model->standing.loaders) {
        fail(supervisor, model, &homes);
    } else if (!is_active(model) && !model->retired && homes.hopeful & supervisor->up) {
        revive(model, now_ns);
    }
    queue->workers = model->standing.holders & homes.fit;
    queue->preferred = queue->workers & homes.accelerated;
}

void placement_review(struct supervisor *supervisor, int64_t now_ns)
{
    struct models *models = &supervisor->server->models;

    for (struct model *model = TAILQ_FIRST(&models->alive), *next; model; model = next) {
        next = TAILQ_NEXT(model, alive_link);
        if (model->retired && !is_in_hand(supervisor, model) && !is_in_use(supervisor, model)) {
            remove_snapshot(supervisor->server, model);
            models_remove(models, model);
            continue;
        }
        review(supervisor, model, now_ns);
        /* The end of its last request is no event here. */
        supervisor->unsettled |= model->retired;
    }
}

/* Advancing. */

static bool should_load(const struct worker *worker, const struct model *model)
{
    const struct supervisor *supervisor = worker->supervisor;
    const struct standing *standing = &model->standing;

    if (!is_active(model) || standing->holders & worker_bit(worker) ||
        !placement_may_hold(worker, model) || !is_wanted(model)) {
        return false;
    }
    if (!standing->proven && (standing->loaders || worker == supervisor->rollout.successor)) {
        return false;
    }
    if (worker->kind == WORKER_REMOTE && !standing->proven) {
        struct homes homes = homes_of(supervisor, model);

        return !(homes.hopeful & homes.local);
    }
    return true;
}

/* First those that requests wait for, then those that are known to load. */
struct model *placement_next(const struct worker *worker)
{
    struct model *next = NULL;
    struct model *model;

    FOR_EACH_ALIVE(model, worker->supervisor)
    {
        if (!should_load(worker, model)) {
            continue;
        }
        if (model->lane.queue.length > 0) {
            return model;
        }
        next = !next || (model->standing.proven && !next->standing.proven) ? model : next;
    }
    return next;
}

/* A request's second try, and a suspect's load, do not start beside anything else. */
static void start_load(struct worker *worker, int64_t now_ns)
{
    struct model *model = placement_next(worker);
    unsigned suspicions = model ? model->standing.suspicions : 0;

    worker->quiet_until_ns = suspicions > 0 ? INT64_MAX : 0;
    if (!model) {
        return;
    }
    if (worker->job.count > 0 && (suspicions > 0 || worker->job.calls[0]->crashes > 0)) {
        worker->supervisor->unsettled = true;
        return;
    }
    if (suspicions == 1) {
        worker->quiet_until_ns = now_ns + QUIET_NS;
    }
    model->standing.loaders |= worker_bit(worker);
    worker_load(worker, model);
}

static void start_unload(struct worker *worker)
{
    struct model *model;

    FOR_EACH_ALIVE(model, worker->supervisor)
    {
        if (model->retired && model->standing.holders & worker_bit(worker) &&
            !is_in_use(worker->supervisor, model)) {
            worker_unload(worker, model);
            return;
        }
    }
}

/* It waits for an accelerator, where its requests are meant to go. If it takes over traffic, it
 * also waits for the local workers that are loading it, so that capacity does not drop. */
static bool is_warm(const struct supervisor *supervisor, const struct model *model)
{
    if (model->state != MODEL_LOADING || model->retired || !model->lane.queue.workers) {
        return false;
    }
    struct homes homes = homes_of(supervisor, model);
    if (homes.hopeful & homes.accelerated & homes.near &&
        !(model->lane.queue.workers & homes.accelerated)) {
        return false;
    }
    return !(model->standing.loaders & homes.local) ||
           !models_serve(&supervisor->server->models, model->name);
}

void placement_advance(struct supervisor *supervisor, int64_t now_ns)
{
    struct server *server = supervisor->server;
    struct model *model;

    for (size_t slot = 0; slot < supervisor->slot_count; slot++) {
        struct worker *worker = supervisor->slots[slot];

        if (!worker || worker->phase != WORKER_UP || worker->dismissed) {
            continue;
        }
        if (!worker->unload.model) {
            start_unload(worker);
        }
        if (!worker->load.model) {
            start_load(worker, now_ns);
        }
    }
    FOR_EACH_ALIVE(model, supervisor)
    {
        if (is_warm(supervisor, model)) {
            lane_configure(&model->lane, server->config, &model->settings,
                           model->interface.batchable);
            models_publish(&server->models, model);
        }
    }
}

size_t placement_count(const struct worker *worker)
{
    const struct model *model;
    size_t count = 0;

    TAILQ_FOREACH(model, &worker->supervisor->server->models.all, link)
    {
        count += (model->lane.queue.workers & worker_bit(worker)) != 0;
    }
    return count;
}

/* What workers report. */

static void end_load(struct worker *worker, struct model *model)
{
    struct standing *standing = &model->standing;

    standing->loaders &= ~worker_bit(worker);
    if (!standing->has_snapshot) {
        standing->has_snapshot = state_has_snapshot(
            &worker->supervisor->server->state, model->lane.model_id, &standing->has_external_data);
    }
    supervisor_note_change(worker->supervisor);
}

/* The workers that a failed load speaks for. While nobody has the model, they are all that would
 * fare the same: the local ones with that device. */
static uint64_t peers(const struct worker *worker, const struct model *model)
{
    const struct supervisor *supervisor = worker->supervisor;
    uint64_t set = worker_bit(worker);

    if (model->lane.queue.workers || worker->kind == WORKER_REMOTE ||
        worker == supervisor->rollout.successor) {
        return set;
    }
    for (size_t i = 0; i < supervisor->count; i++) {
        const struct worker *other = supervisor->workers[i];
        bool alike = other->kind != WORKER_REMOTE &&
                     strcmp(other->greeting.device, worker->greeting.device) == 0;

        set |= alike ? worker_bit(other) : 0;
    }
    return set & ~model->standing.holders;
}

static void refuse(struct worker *worker, struct model *model, uint64_t *set,
                   const opd_error *cause)
{
    *set |= peers(worker, model);
    if (model->state != MODEL_FAILED) {
        model->error = *cause;
    }
    if (homes_of(worker->supervisor, model).hopeful) {
        log_warning("worker %u cannot load model \"%s\" version %" PRId64 ": %s", worker->id,
                    model->name, model->version, cause->message);
    }
}

void placement_loaded(struct worker *worker, struct model *model, const msgpack_object *answer,
                      opd_error *error)
{
    struct standing *standing = &model->standing;
    /* The formats that `describe` gives are those of the device that takes the requests. */
    bool describes = model->state == MODEL_LOADING && !model->has_served &&
                     (!model->lane.queue.workers || worker_has_accelerator(worker));

    end_load(worker, model);
    if (worker->dismissed) {
        return;
    }
    struct interface interface;
    if (error->status != OPD_OK ||
        (describes &&
         interface_unpack(&interface, unpack_find(answer, "interface"), model->zone, error))) {
        refuse(worker, model, &standing->refusers, error);
        return;
    }
    if (describes) {
        model->interface = interface;
    }
    standing->holders |= worker_bit(worker);
    standing->refusers &= ~worker_bit(worker);
    standing->victims &= ~worker_bit(worker);
    standing->proven = true;
    standing->kills = 0;
    standing->suspicions = 0;
}

void placement_unloaded(struct worker *worker, struct model *model)
{
    model->standing.holders &= ~worker_bit(worker);
    supervisor_note_change(worker->supervisor);
}

void placement_forget(struct worker *worker, struct model *loading)
{
    uint64_t bit = worker_bit(worker);
    struct model *model;

    if (loading) {
        end_load(worker, loading);
    }
    if (loading && !loading->standing.loaders) {
        state_remove_drafts(&worker->supervisor->server->state, loading->lane.model_id);
    }
    FOR_EACH_ALIVE(model, worker->supervisor)
    {
        struct standing *standing = &model->standing;

        /* If that was its last home, those that could not load it have to try again. A remote
         * worker may come back with other plugins. */
        if (standing->holders == bit) {
            standing->refusers = 0;
        } else if (is_active(model) || (worker->kind == WORKER_REMOTE && standing->has_snapshot)) {
            standing->refusers &= ~bit;
        }
        standing->holders &= ~bit;
        model->lane.queue.workers &= ~bit;
    }
}

void placement_blame(struct worker *worker, struct model *model, enum blame blame, const char *how)
{
    struct standing *standing = &model->standing;
    opd_error error;

    opd_error_set(&error, OPD_WORKER_CRASHED, "the worker ended with %s while loading it", how);
    if (blame == BLAME_CERTAIN) {
        refuse(worker, model, &standing->victims, &error);
    } else if (blame == BLAME_SHARED) {
        standing->suspicions++;
    } else if (++standing->kills >= MAX_KILLS) {
        /* Kills alone never fail a model that has been loaded before. */
        standing->kills = 0;
        if (!standing->proven || model->lane.queue.workers) {
            refuse(worker, model, standing->proven ? &standing->refusers : &standing->victims,
                   &error);
        }
    }
}

/* Fails the calls of an operator, or all for NULL. Those that were in a worker when it ended keep
 * their second try. */
static void turn_away(struct queue *queue, const char *op, const opd_error *error)
{
    for (struct ticket *ticket = TAILQ_FIRST(&queue->tickets), *next; ticket; ticket = next) {
        next = TAILQ_NEXT(ticket, link);
        if (call_of(ticket)->crashes == 0 && (!op || strcmp(op, ticket->request->op) == 0)) {
            call_fail(call_of(ticket), error);
        }
    }
}

void placement_strike(struct worker *worker, const char *how)
{
    struct supervisor *supervisor = worker->supervisor;
    struct lane *lane = worker->job.lane;
    struct model *model = lane->model;
    const char *op = worker->job.calls[0]->request.op;
    struct strike strike = {worker->job_since_ns, clock_ns(), how,
                            supervisor->server->config->cool_down_ms};
    opd_error error;

    if (!model && culprits_strike(&supervisor->culprits, op, &strike)) {
        (void)culprits_check(&supervisor->culprits, op, strike.ended_ns, &error);
        turn_away(&lane->queue, op, &error);
    } else if (model && model->state == MODEL_READY &&
               strikes_add(&model->standing.strikes, &strike, &error)) {
        model->standing.cool_until_ns = strike.ended_ns + (int64_t)strike.cool_down_ms * NS_PER_MS;
        model_fail(model, &error);
        (void)model_refusal(model, &error);
        turn_away(&lane->queue, NULL, &error);
        supervisor_note_change(supervisor);
    }
}

void placement_admit(const struct worker *successor)
{
    struct model *model;

    FOR_EACH_ALIVE(model, successor->supervisor)
    {
        model->standing.victims &= ~worker_bit(successor);
        model->standing.refusers &= ~worker_bit(successor);
    }
}

void placement_inherit(const struct worker *successor, const struct worker *worker)
{
    struct model *model;

    FOR_EACH_ALIVE(model, worker->supervisor)
    {
        if (!is_active(model) && unwilling(model) & worker_bit(worker)) {
            model->standing.refusers |= worker_bit(successor);
        }
    }
}

void placement_pardon(struct supervisor *supervisor)
{
    uint64_t remote = 0;
    struct model *model;

    for (size_t i = 0; i < supervisor->count; i++) {
        const struct worker *worker = supervisor->workers[i];

        remote |= worker->kind == WORKER_REMOTE ? worker_bit(worker) : 0;
    }
    FOR_EACH_ALIVE(model, supervisor)
    {
        if (model->state == MODEL_READY) {
            model->standing.refusers &= ~remote;
            model->standing.victims &= ~remote;
        }
    }
}

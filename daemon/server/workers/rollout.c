#include "daemon/server/workers/rollout.h"

#include <inttypes.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/server/server.h"
#include "daemon/server/workers/placement.h"

void rollout_begin(struct supervisor *supervisor)
{
    struct rollout *rollout = &supervisor->rollout;

    rollout->running = true;
    rollout->generation++;
    rollout->error.status = OPD_OK;
    quarantine_clear(&supervisor->quarantine);
    supervisor->culprits = (struct culprits){0};
    placement_pardon(supervisor);
    for (size_t i = 0; i < supervisor->count; i++) {
        struct worker *worker = supervisor->workers[i];

        if (worker->phase == WORKER_DOWN) {
            worker->since_ns = clock_ns();
        }
    }
    supervisor_note_change(supervisor);
}

static void dismiss(struct supervisor *supervisor, struct worker *worker)
{
    worker->dismissed = true;
    placement_forget(worker, NULL);
    supervisor->rollout.leaver = worker;
    supervisor->rollout.successor = NULL;
    supervisor_note_change(supervisor);
}

/* The workers stay as if they were of `generation`. */
static void give_up(struct supervisor *supervisor, int64_t generation, const opd_error *cause)
{
    log_error("the old workers stay, because %s", cause->message);
    if (generation == supervisor->rollout.generation) {
        supervisor->rollout.error = *cause;
    }
    for (size_t i = 0; i < supervisor->count; i++) {
        struct worker *worker = supervisor->workers[i];

        worker->generation = worker->generation > generation ? worker->generation : generation;
    }
}

static opd_status check(const struct worker *successor, const struct worker *worker,
                        opd_error *error)
{
    const struct model *model;

    if (!worker_is_expected(successor)) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "a new one cannot start: %s",
                        successor->trouble.message);
    }
    TAILQ_FOREACH(model, &worker->supervisor->server->models.all, link)
    {
        if (model->lane.queue.workers & worker_bit(worker) &&
            !placement_may_hold(successor, model)) {
            return OPD_FAIL(error, OPD_UNAVAILABLE,
                            "a new one cannot load model \"%s\" version %" PRId64 ": %s",
                            model->name, model->version, model->error.message);
        }
    }
    return OPD_OK;
}

static void promote(struct supervisor *supervisor, struct worker *successor, struct worker *worker)
{
    placement_inherit(successor, worker);
    successor->restarts = worker->restarts;
    successor->jobs = worker->jobs;
    successor->compute_us = worker->compute_us;
    successor->busy_ns = worker->busy_ns;
    supervisor->workers[worker->id] = successor;
    dismiss(supervisor, worker);
}

static void tend_successor(struct supervisor *supervisor, struct worker *successor)
{
    struct worker *worker = supervisor->workers[successor->id];
    opd_error error;

    if (check(successor, worker, &error) != OPD_OK) {
        give_up(supervisor, successor->generation, &error);
        dismiss(supervisor, successor);
    } else if (successor->phase == WORKER_UP &&
               (worker->phase != WORKER_UP ||
                (!successor->load.model && !placement_next(successor)))) {
        promote(supervisor, successor, worker);
    }
}

/* One that is down will start with the new plugins anyway. */
static struct worker *next_stale(const struct supervisor *supervisor)
{
    for (size_t i = 0; i < supervisor->count; i++) {
        struct worker *worker = supervisor->workers[i];

        if (worker->kind != WORKER_REMOTE && worker->link &&
            worker->generation < supervisor->rollout.generation) {
            return worker;
        }
    }
    return NULL;
}

static void add_successor(struct supervisor *supervisor, const struct worker *worker)
{
    struct rollout *rollout = &supervisor->rollout;
    opd_error error;

    rollout->successor = supervisor_add(supervisor, worker->kind, worker->address, worker->id);
    if (rollout->successor) {
        rollout->successor->thread_quota = worker->thread_quota;
        placement_admit(rollout->successor);
    } else {
        opd_error_set(&error, OPD_UNAVAILABLE, "there is no room for a new one");
        give_up(supervisor, rollout->generation, &error);
    }
    supervisor_note_change(supervisor);
}

void rollout_tend(struct supervisor *supervisor)
{
    struct rollout *rollout = &supervisor->rollout;

    if (rollout->successor) {
        tend_successor(supervisor, rollout->successor);
    }
    if (rollout->leaver && rollout->leaver->phase == WORKER_DOWN) {
        supervisor_remove(supervisor, rollout->leaver);
        rollout->leaver = NULL;
    }
    if (!rollout->running || rollout->successor || rollout->leaver) {
        return;
    }
    const struct worker *stale = next_stale(supervisor);
    if (!stale) {
        rollout->running = false;
        if (rollout->error.status == OPD_OK) {
            log_info("the workers are replaced");
        }
        lifecycle_retry(&supervisor->server->lifecycle);
    } else if (stale->phase == WORKER_UP) {
        add_successor(supervisor, stale);
    }
}

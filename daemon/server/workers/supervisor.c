#include "daemon/server/workers/supervisor.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/cpu.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/calls/methods.h"
#include "daemon/server/server.h"
#include "daemon/server/workers/placement.h"
#include "proto/text.h"

enum {
    HALF_LIFE_NS = 1000000000, /* of the work that counts as a worker's load */
};

void supervisor_note_change(struct supervisor *supervisor)
{
    supervisor->changed = true;
    pack_fini(&supervisor->catalogue);
}

struct worker *supervisor_add(struct supervisor *supervisor, enum worker_kind kind,
                              const char *address, unsigned id)
{
    unsigned slot = 0;

    while (slot < CONFIG_MAX_WORKERS && supervisor->slots[slot]) {
        slot++;
    }
    struct worker *worker =
        slot < CONFIG_MAX_WORKERS ? worker_new(supervisor, kind, address, id, slot) : NULL;
    if (worker) {
        supervisor->slots[slot] = worker;
        supervisor->slot_count = size_max(supervisor->slot_count, slot + 1);
        supervisor->server->batcher.devices[slot] = worker->greeting.device;
    }
    return worker;
}

void supervisor_remove(struct supervisor *supervisor, struct worker *worker)
{
    supervisor->slots[worker->slot] = NULL;
    supervisor->server->batcher.devices[worker->slot] = NULL;
    worker_free(worker);
}

/* Why nobody is left for a request. `absent` is a worker that would do if it could start. */
static opd_status explain(const struct model *model, const char *device,
                          const struct worker *absent, bool exists, opd_error *error)
{
    if (absent) {
        opd_error_set(error, OPD_UNAVAILABLE, "no worker ");
        if (device) {
            error_append(error, "with the device \"%s\" ", device);
        }
        error_append(error, "is able to start: %s", absent->trouble.message);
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

opd_status supervisor_check(const struct supervisor *supervisor, const struct lane *lane,
                            const char *device, opd_error *error)
{
    const struct model *model = lane ? lane->model : NULL;
    const struct worker *absent = NULL;
    bool exists = false;

    for (size_t i = 0; i < supervisor->count; i++) {
        const struct worker *worker = supervisor->workers[i];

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

uint64_t supervisor_twins(const struct supervisor *supervisor, unsigned slot)
{
    const struct worker *worker = supervisor->slots[slot];
    uint64_t twins = worker_bit(worker);

    for (size_t i = 0; i < supervisor->count; i++) {
        const struct worker *other = supervisor->workers[i];

        if (other != worker && greeting_has_same_ops(&worker->greeting, &other->greeting)) {
            twins |= worker_bit(other);
        }
    }
    return twins;
}

bool supervisor_has_worker(const struct supervisor *supervisor)
{
    for (size_t i = 0; i < supervisor->count; i++) {
        if (supervisor->workers[i]->phase == WORKER_UP) {
            return true;
        }
    }
    return false;
}

bool supervisor_knows_ops(const struct supervisor *supervisor)
{
    for (size_t i = 0; i < supervisor->count; i++) {
        if (worker_is_new(supervisor->workers[i])) {
            return false;
        }
    }
    return supervisor->has_served;
}

/* A single operator is not worth the copies to a device, unless it asks for one. */
static void count_workers(struct supervisor *supervisor)
{
    struct queue *operators = &supervisor->server->operators.queue;
    uint64_t cpus = 0;

    supervisor->up = 0;
    for (size_t i = 0; i < supervisor->count; i++) {
        const struct worker *worker = supervisor->workers[i];

        supervisor->up |= worker->phase == WORKER_UP ? worker_bit(worker) : 0;
        if (worker_is_expected(worker) && strcmp(worker->greeting.device, "cpu") == 0) {
            cpus |= worker_bit(worker);
        }
    }
    supervisor->has_served |= supervisor->up != 0;
    operators->workers = supervisor->up;
    operators->preferred = cpus;
}

/* Nothing is left waiting for a worker that does not come, or for the one that had its operator. */
static void fail_stranded(struct supervisor *supervisor)
{
    struct batcher *batcher = &supervisor->server->batcher;
    opd_error error;

    for (struct queue *queue = TAILQ_FIRST(&batcher->waiting), *next_queue; queue;
         queue = next_queue) {
        next_queue = TAILQ_NEXT(queue, link);
        for (struct ticket *ticket = TAILQ_FIRST(&queue->tickets), *next; ticket; ticket = next) {
            struct call *call = call_of(ticket);

            next = TAILQ_NEXT(ticket, link);
            ticket->barred = 0;
            if (supervisor_check(supervisor, call->lane, call->request.device, &error) != OPD_OK) {
                call_fail(call, &error);
            }
        }
    }
}

static void review(struct supervisor *supervisor, int64_t now_ns)
{
    bool changed = supervisor->changed;

    supervisor->changed = false;
    supervisor->server->models.changed = false;
    supervisor->unsettled = false;
    supervisor->review_ns = INT64_MAX;
    if (supervisor->server->phase == SERVER_SERVING) {
        rollout_tend(supervisor);
    }
    count_workers(supervisor);
    placement_review(supervisor, now_ns);
    if (changed) {
        fail_stranded(supervisor);
    }
    while (supervisor->awaiting_hello.length > 0 && supervisor_knows_ops(supervisor)) {
        methods_serve(call_of(TAILQ_FIRST(&supervisor->awaiting_hello.tickets)));
    }
}

static void fade_loads(struct supervisor *supervisor, int64_t now_ns)
{
    size_t halvings = (size_t)((now_ns - supervisor->faded_ns) / HALF_LIFE_NS);

    for (size_t i = 0; halvings > 0 && i < supervisor->count; i++) {
        supervisor->workers[i]->busy_ns >>= size_min(halvings, 63);
        supervisor->faded_ns = now_ns;
    }
}

/* One that is loading a model has to share its threads. */
static bool is_less_loaded(const struct worker *a, const struct worker *b)
{
    if (!a->load.model != !b->load.model) {
        return !a->load.model;
    }
    return a->busy_ns < b->busy_ns;
}

/* The least loaded chooses first. */
static void hand_out_jobs(struct supervisor *supervisor, int64_t now_ns)
{
    uint64_t idle = 0;

    for (size_t i = 0; i < supervisor->count; i++) {
        const struct worker *worker = supervisor->workers[i];

        idle |= worker_can_run(worker, now_ns) ? worker_bit(worker) : 0;
    }
    while (idle && !TAILQ_EMPTY(&supervisor->server->batcher.waiting)) {
        struct worker *best = supervisor->slots[__builtin_ctzll(idle)];

        for (uint64_t rest = idle; rest; rest &= rest - 1) {
            struct worker *worker = supervisor->slots[__builtin_ctzll(rest)];

            best = is_less_loaded(worker, best) ? worker : best;
        }
        worker_run(best, idle);
        idle &= ~worker_bit(best);
    }
}

static void on_alarm(uv_timer_t *timer)
{
    /* The loop is awake, and dispatches before it sleeps again. */
    ((struct supervisor *)timer->data)->alarm_ns = INT64_MAX;
}

static bool has_news(const struct supervisor *supervisor)
{
    return supervisor->changed || supervisor->server->models.changed;
}

/* An alarm that is too early does no harm, so a job usually leaves it as it is. */
static void set_alarm(struct supervisor *supervisor, int64_t now_ns)
{
    int64_t due_ns = has_news(supervisor) ? now_ns : supervisor->review_ns;

    for (size_t slot = 0; slot < supervisor->slot_count; slot++) {
        const struct worker *worker = supervisor->slots[slot];
        int64_t own_ns = worker ? worker_due_ns(worker, now_ns) : INT64_MAX;

        due_ns = own_ns < due_ns ? own_ns : due_ns;
    }
    if (due_ns < supervisor->alarm_ns) {
        int64_t delay_ms = due_ns > now_ns ? (due_ns - now_ns) / NS_PER_MS + 1 : 0;

        supervisor->alarm_ns = due_ns;
        (void)uv_timer_start(&supervisor->alarm, on_alarm, (uint64_t)delay_ms, 0);
    }
}

void supervisor_dispatch(struct supervisor *supervisor)
{
    struct server *server = supervisor->server;
    int64_t now_ns = clock_ns();
    opd_error error;

    if (supervisor->stopping) {
        return;
    }
    for (size_t slot = 0; slot < supervisor->slot_count; slot++) {
        if (supervisor->slots[slot]) {
            worker_tend(supervisor->slots[slot], now_ns);
        }
    }
    /* A remote worker may simply start later than opd. */
    if (!supervisor->has_served && !supervisor_has_worker(supervisor) &&
        server->config->remote_workers.count == 0 &&
        supervisor_check(supervisor, NULL, NULL, &error) != OPD_OK) {
        log_error("no worker could start");
        server_abort(server);
        return;
    }
    fade_loads(supervisor, now_ns);
    if (has_news(supervisor) || supervisor->unsettled || now_ns >= supervisor->review_ns) {
        review(supervisor, now_ns);
        /* Before loads start, so that second tries run alone. */
        hand_out_jobs(supervisor, now_ns);
        placement_advance(supervisor, now_ns);
        lifecycle_tend(&server->lifecycle);
    }
    hand_out_jobs(supervisor, now_ns);
    set_alarm(supervisor, now_ns);
}

static bool add_workers(struct supervisor *supervisor, enum worker_kind kind, size_t count,
                        const char *const *addresses)
{
    for (size_t i = 0; i < count; i++) {
        struct worker *worker = supervisor_add(supervisor, kind, addresses ? addresses[i] : NULL,
                                               (unsigned)supervisor->count);

        if (!worker) {
            return false;
        }
        supervisor->workers[supervisor->count++] = worker;
    }
    return true;
}

/* Local workers of both kinds get equal parts, and the first ones what is left over. */
static void share_cores(struct supervisor *supervisor, const struct config *config)
{
    size_t local = config->workers + config->gpus.count;
    size_t cores = cpu_budget();
    size_t total = 0;

    for (size_t i = 0; i < local; i++) {
        size_t share = size_max(1, cores / local + (i < cores % local));

        supervisor->workers[i]->thread_quota = config->threads ? config->threads : share;
        total += supervisor->workers[i]->thread_quota;
    }
    if (total > cores) {
        log_warning("--workers, --gpu and --threads make %zu compute threads for %zu core%s, so "
                    "they will slow each other down",
                    total, cores, cores == 1 ? "" : "s");
    }
}

opd_status supervisor_start(struct supervisor *supervisor, struct server *server, opd_error *error)
{
    const struct config *config = server->config;

    *supervisor = (struct supervisor){.server = server, .alarm_ns = INT64_MAX};
    pack_init(&supervisor->catalogue);
    queue_init(&supervisor->awaiting_hello, &server->batcher);
    supervisor->awaiting_hello.max_length = config->max_queue;
    (void)uv_timer_init(&server->loop, &supervisor->alarm);
    supervisor->alarm.data = supervisor;
    if (!add_workers(supervisor, WORKER_CPU, config->workers, NULL) ||
        !add_workers(supervisor, WORKER_GPU, config->gpus.count, config->gpus.items) ||
        !add_workers(supervisor, WORKER_REMOTE, config->remote_workers.count,
                     config->remote_workers.items)) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "out of memory");
    }
    share_cores(supervisor, config);
    return OPD_OK;
}

void supervisor_stop(struct supervisor *supervisor)
{
    supervisor->stopping = true;
    if (supervisor->server) {
        uv_close((uv_handle_t *)&supervisor->alarm, NULL);
    }
    for (size_t slot = 0; slot < supervisor->slot_count; slot++) {
        if (supervisor->slots[slot]) {
            worker_end(supervisor->slots[slot]);
        }
    }
}

void supervisor_kill(struct supervisor *supervisor)
{
    for (size_t slot = 0; slot < supervisor->slot_count; slot++) {
        if (supervisor->slots[slot] && supervisor->slots[slot]->link) {
            link_kill(supervisor->slots[slot]->link);
        }
    }
}

void supervisor_fini(struct supervisor *supervisor)
{
    for (size_t slot = 0; slot < supervisor->slot_count; slot++) {
        if (supervisor->slots[slot]) {
            worker_free(supervisor->slots[slot]);
        }
    }
    quarantine_clear(&supervisor->quarantine);
    pack_fini(&supervisor->catalogue);
}

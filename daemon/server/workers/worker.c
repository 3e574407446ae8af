#include "daemon/server/workers/worker.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/server.h"
#include "daemon/server/workers/local_link.h"
#include "daemon/server/workers/placement.h"
#include "daemon/server/workers/remote_link.h"
#include "proto/unpack.h"

enum {
    HELLO_ID = 1,
    LONG_LIFE_NS = 1000000000, /* a worker that lived so long is replaced at once */
    PROGRESS_PER_LIMIT = 64,   /* the most notices of progress within a job's time limit */
    FIRST_DELAY_MS = 10,
    LONGEST_DELAY_MS = 320, /* for a worker that came up before it died */
};

/* For a worker that does not come up. */
static const struct {
    unsigned starts; /* that fail in a row before nobody waits for it */
    size_t longest_delay_ms;
} patience[] = {
    [WORKER_CPU] = {3, 5120},
    [WORKER_GPU] = {3, 40960}, /* each start loads the vendor's libraries */
    [WORKER_REMOTE] = {1, 2560},
};

static struct server *server_of(const struct worker *worker)
{
    return worker->supervisor->server;
}

static const struct config *config_of(const struct worker *worker)
{
    return server_of(worker)->config;
}

struct worker *worker_new(struct supervisor *supervisor, enum worker_kind kind, const char *address,
                          unsigned id, unsigned slot)
{
    struct worker *worker = calloc(1, sizeof *worker);
    const char *device = kind == WORKER_CPU ? "cpu" : kind == WORKER_GPU ? address : "";

    if (!worker) {
        return NULL;
    }
    worker->supervisor = supervisor;
    worker->kind = kind;
    worker->address = address;
    worker->id = id;
    worker->slot = slot;
    greeting_init(&worker->greeting, device);
    return worker;
}

void worker_free(struct worker *worker)
{
    greeting_fini(&worker->greeting);
    free(worker);
}

/* Sending. */

static int64_t begin_message(struct worker *worker, struct pack *pack, const char *type)
{
    pack_init(pack);
    pack_map(pack, NULL);
    pack_string(pack, "type", type);
    pack_int(pack, "id", ++worker->last_id);
    return worker->last_id;
}

static void send_message(struct worker *worker, struct pack *pack)
{
    pack_end(pack);
    link_send(worker->link, pack);
}

void worker_load(struct worker *worker, struct model *model)
{
    char snapshot[PATH_MAX];
    struct pack pack;

    state_restore(&server_of(worker)->state);
    state_snapshot_path(&server_of(worker)->state, model->lane.model_id, snapshot);
    worker->load = (struct errand){model, begin_message(worker, &pack, "load"), clock_ns()};
    pack_int(&pack, "model", model->lane.model_id);
    pack_string(&pack, "name", model->name);
    pack_int(&pack, "version", model->version);
    pack_string(&pack, "path", model->path);
    pack_string(&pack, "root", model->root);
    pack_string(&pack, "snapshot", snapshot);
    pack_map(&pack, "settings");
    settings_pack(&model->settings, &pack);
    pack_end(&pack);
    send_message(worker, &pack);
}

void worker_unload(struct worker *worker, struct model *model)
{
    struct pack pack;

    worker->unload = (struct errand){model, begin_message(worker, &pack, "unload"), clock_ns()};
    pack_int(&pack, "model", model->lane.model_id);
    send_message(worker, &pack);
}

static int64_t limit_of_job(const struct worker *worker)
{
    const struct model *model = worker->job.lane->model;
    size_t limit_ms = model ? model->settings.max_run_ms : config_of(worker)->max_run_ms;

    /* Tuning runs a model many times over. */
    if (worker->job.calls[0]->request.method == METHOD_TUNE) {
        limit_ms = size_max(limit_ms, config_of(worker)->load_timeout_ms);
    }
    return (int64_t)(limit_ms * job_batches(&worker->job));
}

static int64_t progress_interval_ns(const struct worker *worker)
{
    return worker->job_limit_ms * NS_PER_MS / PROGRESS_PER_LIMIT;
}

/* A run may have begun up to one interval after the last notice. */
static int64_t job_deadline(const struct worker *worker)
{
    return worker->job_moved_ns + progress_interval_ns(worker) + worker->job_limit_ms * NS_PER_MS;
}

void worker_run(struct worker *worker, uint64_t idle)
{
    struct pack pack;

    if (!job_take(&worker->job, server_of(worker), worker->slot, idle)) {
        return;
    }
    worker->jobs++;
    worker->job_id = begin_message(worker, &pack, "job");
    worker->job_since_ns = clock_ns();
    worker->job_moved_ns = worker->job_since_ns;
    worker->job_limit_ms = limit_of_job(worker);
    pack_int(&pack, "progress_ns", progress_interval_ns(worker));
    job_pack(&worker->job, &pack);
    pack_end(&pack);
    link_send_job(worker->link, &pack);
}

static void doom(struct worker *worker, enum worker_doom why)
{
    worker->doom = why;
    worker->phase = WORKER_ENDING;
    link_kill(worker->link);
}

void worker_end(struct worker *worker)
{
    if (worker->phase == WORKER_UP && !worker->load.model && worker->job.count == 0) {
        worker->doom = DOOM_SPENT;
        worker->phase = WORKER_ENDING;
        worker->since_ns = clock_ns();
        link_stop(worker->link);
    } else if (worker->phase == WORKER_UP || worker->phase == WORKER_STARTING) {
        doom(worker, DOOM_SPENT);
    }
}

/* Receiving. */

static void log_arrival(const struct worker *worker)
{
    int64_t threads = worker->greeting.threads;
    char process[32] = "";

    if (worker->link->pid) {
        (void)snprintf(process, sizeof process, " as process %d", worker->link->pid);
    }
    log_info("worker %u is up%s%s%s, with %" PRId64 " thread%s", worker->id, process,
             worker->address ? " on " : "", worker->address ? worker->address : "", threads,
             threads == 1 ? "" : "s");
}

static bool finish_hello(struct worker *worker, const msgpack_object *answer)
{
    if (!greeting_read(&worker->greeting, answer)) {
        return false;
    }
    worker->phase = WORKER_UP;
    worker->greeted = true;
    worker->has_greeted = true;
    worker->failed_starts = 0;
    log_arrival(worker);
    supervisor_note_change(worker->supervisor);
    return true;
}

static bool has_lost_device(const msgpack_object *answer)
{
    bool lost = false;

    return unpack_bool(unpack_find(answer, "lost"), &lost) && lost;
}

/* As in a crash, a job and a new model beside it are both only suspects. */
static void lose_device(struct worker *worker)
{
    const char *how = "a device error";
    struct model *loading = worker->load.model;

    log_error("worker %u has lost its device", worker->id);
    if (!loading || loading->standing.proven) {
        placement_strike(worker, how);
    }
    if (loading) {
        placement_blame(worker, loading, BLAME_SHARED, how);
    }
    doom(worker, DOOM_SPENT);
}

static bool finish_job(struct worker *worker, const msgpack_object *answer, const opd_error *error)
{
    if (has_lost_device(answer)) {
        lose_device(worker);
    }
    if (error->status != OPD_OK) {
        job_fail(&worker->job, error);
    } else if (!job_finish(&worker->job, answer)) {
        return false;
    }
    worker->busy_ns += clock_ns() - worker->job_since_ns;
    return true;
}

static struct model *end_errand(struct errand *errand)
{
    struct model *model = errand->model;

    errand->model = NULL;
    return model;
}

static bool take_answer(struct worker *worker, const msgpack_object *answer)
{
    opd_error error;
    int64_t id;

    error.status = unpack_failure(answer, &error);
    if (!unpack_int(unpack_find(answer, "id"), &id)) {
        return false;
    }
    if (!worker->greeted) {
        return id == HELLO_ID && finish_hello(worker, answer);
    }
    if (unpack_equals(unpack_find(answer, "type"), "progress")) {
        if (id == worker->job_id) {
            worker->job_moved_ns = clock_ns();
        }
        return true;
    }
    if (worker->load.model && id == worker->load.id) {
        bool had_company = worker->job.count > 0 || worker->phase == WORKER_ENDING;

        /* Otherwise the job may be the cause, and the worker's end settles the blame. */
        if (!has_lost_device(answer) || !had_company) {
            placement_loaded(worker, end_errand(&worker->load), answer, &error);
        }
        return true;
    }
    if (worker->unload.model && id == worker->unload.id) {
        placement_unloaded(worker, end_errand(&worker->unload));
        return true;
    }
    return worker->job.count > 0 && id == worker->job_id && finish_job(worker, answer, &error);
}

static void on_message(void *context, const msgpack_object *answer)
{
    struct worker *worker = context;

    if (!take_answer(worker, answer)) {
        log_error("worker %u gave a malformed answer", worker->id);
        doom(worker, DOOM_NONE);
    }
}

/* Dying and starting. */

static void schedule_start(struct worker *worker, bool came_up)
{
    int64_t now_ns = clock_ns();
    bool early = !came_up || now_ns - worker->since_ns < LONG_LIFE_NS;
    size_t delay_ms = early ? (size_t)FIRST_DELAY_MS << size_min(worker->early_deaths, 16) : 0;

    worker->early_deaths = early ? worker->early_deaths + 1 : 0;
    delay_ms =
        size_min(delay_ms, came_up ? LONGEST_DELAY_MS : patience[worker->kind].longest_delay_ms);
    worker->since_ns = now_ns + (int64_t)delay_ms * NS_PER_MS;
}

/* A worker that stays away for the same reason is logged once. */
static void fail_start(struct worker *worker, const char *why)
{
    bool known = worker->failed_starts > 0 && strcmp(worker->trouble.message, why) == 0;

    log_write(known ? OPD_LOG_DEBUG : OPD_LOG_ERROR, "worker %u cannot start: %s", worker->id, why);
    opd_error_set(&worker->trouble, OPD_UNAVAILABLE, "%s", why);
    worker->failed_starts++;
    schedule_start(worker, false);
}

static void end_start(struct worker *worker, const struct link_end *end)
{
    bool hung = worker->doom == DOOM_START_HUNG;
    opd_error why;

    if (hung) {
        opd_error_set(&why, OPD_UNAVAILABLE, "it hung for %zu ms (--start-timeout-ms)",
                      config_of(worker)->start_timeout_ms);
    } else {
        opd_error_set(&why, OPD_UNAVAILABLE, "it ended with %s", end->how);
    }
    if (end->plugin && worker->kind != WORKER_REMOTE && (hung || end->cause != LINK_LOST) &&
        quarantine_add(&worker->supervisor->quarantine, end->plugin, why.message)) {
        worker->since_ns = clock_ns();
        return;
    }
    fail_start(worker, end->complaint ? end->complaint : why.message);
    /* One that exits of its own accord, and never did better, would do so again. */
    if (end->cause == LINK_EXITED && !worker->has_greeted) {
        worker->failed_starts = patience[worker->kind].starts;
    }
}

/* A job and a new model beside it are both only suspects, even of a hang: a load can hold up a
 * job. That death is not held against the job; the model soon loads alone, so there are few. */
static void end_life(struct worker *worker, const struct link_end *end, struct model *loading,
                     bool unloading)
{
    bool running = worker->job.count > 0;
    bool crashed = worker->doom == DOOM_NONE && end->cause != LINK_LOST;
    bool job_hung = worker->doom == DOOM_JOB_HUNG;
    bool doubtful = (crashed || job_hung) && loading && !loading->standing.proven;
    const char *how = end->how;
    char hang[96];
    opd_error error;

    if (job_hung || worker->doom == DOOM_LOAD_HUNG) {
        (void)snprintf(hang, sizeof hang, "a hang of %" PRId64 " ms (%s)",
                       job_hung ? worker->job_limit_ms
                                : (int64_t)config_of(worker)->load_timeout_ms,
                       job_hung ? "max_run_ms" : "--load-timeout-ms");
        how = hang;
    }
    log_error("worker %u ended with %s", worker->id, how);
    opd_error_set(&error, crashed || job_hung ? OPD_WORKER_CRASHED : OPD_UNAVAILABLE,
                  "the request ran twice, and its worker ended both times, last with %s", how);
    if (running && (crashed || job_hung) && !doubtful) {
        placement_strike(worker, how);
    }
    job_retry(&worker->job, doubtful ? NULL : &error);
    if (loading && worker->doom == DOOM_LOAD_HUNG) {
        placement_blame(worker, loading, BLAME_CERTAIN, how);
    } else if (loading && job_hung) {
        placement_blame(worker, loading, BLAME_SHARED, how);
    } else if (loading && worker->doom == DOOM_NONE && (crashed || end->killed)) {
        placement_blame(worker, loading,
                        !crashed               ? BLAME_KILLED
                        : running || unloading ? BLAME_SHARED
                                               : BLAME_CERTAIN,
                        how);
    }
    schedule_start(worker, true);
}

static void on_ended(void *context, const struct link_end *end)
{
    struct worker *worker = context;
    struct model *loading = end_errand(&worker->load);
    bool unloading = end_errand(&worker->unload);
    opd_error error;

    worker->link = NULL;
    worker->phase = WORKER_DOWN;
    placement_forget(worker, loading);
    if (worker->supervisor->stopping || (worker->dismissed && worker->job.count == 0)) {
        if (!end->clean && end->cause != LINK_LOST) {
            log_warning("worker %u ended with %s", worker->id, end->how);
        }
        opd_error_set(&error, OPD_UNAVAILABLE, "the daemon is stopping");
        job_fail(&worker->job, &error);
    } else if (worker->greeted) {
        end_life(worker, end, loading, unloading);
    } else {
        end_start(worker, end);
    }
    worker->greeted = false;
    supervisor_note_change(worker->supervisor);
}

static struct link *open_link(struct worker *worker, opd_error *error)
{
    static const struct link_events events = {on_message, on_ended};
    struct server *server = server_of(worker);
    struct local_worker local = {.id = worker->id,
                                 .slot = worker->slot,
                                 .device = worker->address,
                                 .threads = worker->thread_quota,
                                 .retry = worker->failed_starts > 0,
                                 .quarantine = &worker->supervisor->quarantine};

    if (worker->kind == WORKER_REMOTE) {
        return remote_link_start(server, worker->address, worker->id, &events, worker, error);
    }
    return local_link_start(server, &local, &events, worker, error);
}

static void start(struct worker *worker, int64_t now_ns)
{
    opd_error error;
    struct pack pack;

    /* A remote worker is dialled for as long as it is away. */
    worker->restarts +=
        worker->since_ns != 0 && (worker->kind != WORKER_REMOTE || worker->failed_starts == 0);
    worker->since_ns = now_ns;
    worker->doom = DOOM_NONE;
    worker->quiet_until_ns = 0;
    worker->generation = worker->supervisor->rollout.generation;
    worker->link = open_link(worker, &error);
    if (!worker->link) {
        fail_start(worker, error.message);
        supervisor_note_change(worker->supervisor);
        return;
    }
    worker->phase = WORKER_STARTING;
    worker->last_id = HELLO_ID - 1;
    (void)begin_message(worker, &pack, "hello");
    send_message(worker, &pack);
}

/* Deadlines. */

static int64_t earlier(int64_t a_ns, int64_t b_ns)
{
    return a_ns < b_ns ? a_ns : b_ns;
}

static int64_t errand_deadline(const struct worker *worker, const struct errand *errand)
{
    int64_t limit_ns = (int64_t)config_of(worker)->load_timeout_ms * NS_PER_MS;

    return errand->model ? errand->since_ns + limit_ns : INT64_MAX;
}

static int64_t errands_deadline(const struct worker *worker)
{
    return earlier(errand_deadline(worker, &worker->load),
                   errand_deadline(worker, &worker->unload));
}

/* A hung load lets the job beside it finish. Leaving may take as long as starting. */
static int64_t deadline(const struct worker *worker)
{
    if (worker->phase == WORKER_DOWN) {
        return worker->dismissed ? INT64_MAX : worker->since_ns;
    }
    if (worker->phase == WORKER_UP) {
        return worker->job.count > 0 ? job_deadline(worker) : errands_deadline(worker);
    }
    if (worker->phase == WORKER_STARTING || worker->doom == DOOM_SPENT) {
        return worker->since_ns + (int64_t)config_of(worker)->start_timeout_ms * NS_PER_MS;
    }
    return INT64_MAX;
}

void worker_tend(struct worker *worker, int64_t now_ns)
{
    if (worker->dismissed && worker->job.count == 0) {
        worker_end(worker);
    }
    if (now_ns < deadline(worker)) {
        return;
    }
    if (worker->phase == WORKER_DOWN) {
        start(worker, now_ns);
    } else if (worker->phase == WORKER_STARTING) {
        doom(worker, DOOM_START_HUNG);
    } else if (worker->phase == WORKER_ENDING) {
        link_kill(worker->link);
    } else if (worker->job.count > 0) {
        doom(worker, DOOM_JOB_HUNG);
    } else {
        doom(worker,
             now_ns >= errand_deadline(worker, &worker->load) ? DOOM_LOAD_HUNG : DOOM_SPENT);
    }
}

int64_t worker_due_ns(const struct worker *worker, int64_t now_ns)
{
    int64_t due_ns = deadline(worker);

    if (worker->phase == WORKER_ENDING && due_ns <= now_ns) {
        return INT64_MAX;
    }
    return worker->quiet_until_ns > now_ns ? earlier(due_ns, worker->quiet_until_ns) : due_ns;
}

bool worker_can_run(const struct worker *worker, int64_t now_ns)
{
    return worker->phase == WORKER_UP && worker->job.count == 0 && now_ns >= worker->quiet_until_ns;
}

/* Telling. */

bool worker_is_expected(const struct worker *worker)
{
    return worker->failed_starts < patience[worker->kind].starts;
}

bool worker_is_new(const struct worker *worker)
{
    return worker->kind != WORKER_REMOTE && !worker->has_greeted && worker->failed_starts == 0;
}

bool worker_has_device(const struct worker *worker, const char *device)
{
    const char *own = worker->greeting.device;

    return !device || !device[0] || !own[0] || strcmp(device, own) == 0;
}

bool worker_has_accelerator(const struct worker *worker)
{
    return !worker_has_device(worker, "cpu");
}

const char *worker_state_name(const struct worker *worker)
{
    if (worker->phase == WORKER_UP) {
        return "ready";
    }
    return worker->phase == WORKER_STARTING && worker_is_expected(worker) ? "starting" : "down";
}

void worker_pack(const struct worker *worker, struct pack *pack)
{
    pack_int(pack, "id", worker->id);
    if (worker->link && worker->link->pid) {
        pack_int(pack, "pid", worker->link->pid);
    } else {
        pack_nil(pack, "pid");
    }
    pack_string(pack, "address", worker->address);
    greeting_pack(&worker->greeting, pack);
    pack_string(pack, "state", worker_state_name(worker));
    pack_string(pack, "error", worker->failed_starts > 0 ? worker->trouble.message : NULL);
    pack_int(pack, "restarts", worker->restarts);
    pack_int(pack, "models", (int64_t)placement_count(worker));
    pack_int(pack, "jobs", worker->jobs);
    pack_int(pack, "compute_us", worker->compute_us);
}

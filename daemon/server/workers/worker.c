#include "daemon/server/workers/worker.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/memory_limit.h"
#include "daemon/base/size.h"
#include "daemon/server/scheduler/preemption.h"
#include "daemon/server/workers/open_link.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/text.h"

enum {
    HELLO_ID = 1,
    LONG_LIFE_NS = 1000000000, /* a worker that lived so long is replaced at once */
    PROGRESS_PER_LIMIT = 64,   /* the most notices of progress within a job's time limit */
    SLOW_LOAD_NS = 500000000,
    FIRST_DELAY_MS = 10,
    LONGEST_DELAY_MS = 320, /* for a worker that came up before it died */
};

/* For a worker that does not come up. */
static const struct {
    unsigned starts; /* that fail in a row before nobody waits for it */
    size_t longest_delay_ms;
} start_limits[] = {
    [WORKER_CPU] = {3, 5120},
    [WORKER_GPU] = {3, 40960}, /* each start loads the vendor's libraries */
    [WORKER_REMOTE] = {1, 2560},
};

struct worker *worker_new(struct worker_context *shared, enum worker_kind kind, const char *address,
                          unsigned id, unsigned slot)
{
    struct worker *worker = calloc(1, sizeof *worker);
    const char *device = kind == WORKER_CPU ? "cpu" : kind == WORKER_GPU ? address : "";

    if (!worker) {
        return NULL;
    }
    *worker =
        (struct worker){.shared = shared, .kind = kind, .address = address, .id = id, .slot = slot};
    /* Until its hello, it counts as having the device that it was started for. */
    (void)snprintf(worker->hello.device, sizeof worker->hello.device, "%.*s",
                   (int)strcspn(device, ":"), device);
    return worker;
}

void worker_free(struct worker *worker)
{
    hello_fini(&worker->hello);
    free(worker);
}

/* What it has in hand. */

struct job *worker_job_from(const struct worker *worker, size_t place)
{
    while (place < LINK_MAX_JOBS && worker->in_hand[place].count == 0) {
        place++;
    }
    return place < LINK_MAX_JOBS ? (struct job *)&worker->in_hand[place] : NULL;
}

struct model_command *worker_load_from(const struct worker *worker, size_t place)
{
    while (place < WORKER_MAX_LOADS && !worker->loads[place].model) {
        place++;
    }
    return place < WORKER_MAX_LOADS ? (struct model_command *)&worker->loads[place] : NULL;
}

size_t worker_count_jobs(const struct worker *worker, enum job_state state)
{
    size_t count = 0;

    FOR_EACH_JOB (job, worker) {
        count += job->state == state;
    }
    return count;
}

static size_t count_unpaused(const struct worker *worker)
{
    return worker_count_jobs(worker, JOB_RUNNING) + worker_count_jobs(worker, JOB_PAUSING);
}

/* After any change to its jobs. Those that run divide its time. */
static void recount_jobs(struct worker *worker)
{
    size_t running = count_unpaused(worker);
    int64_t now_ns = clock_ns();

    worker->job_count = running + worker_count_jobs(worker, JOB_PAUSED);
    FOR_EACH_JOB (job, worker) {
        job->had_company |= worker->job_count > 1;
        charge_set_sharers(&job->charge, job->state == JOB_PAUSED ? 0 : running, now_ns);
    }
}

static size_t count_loads(const struct worker *worker)
{
    size_t count = 0;

    FOR_EACH_LOAD (load, worker) {
        count++;
    }
    return count;
}

static bool loads_new_model(const struct worker *worker)
{
    FOR_EACH_LOAD (load, worker) {
        if (!load->model->placement.has_loaded) {
            return true;
        }
    }
    return false;
}

int64_t worker_next_load_ns(const struct worker *worker)
{
    int64_t next_ns = 0;

    FOR_EACH_LOAD (load, worker) {
        if (worker_has_accelerator(worker) || load->model->placement.ambiguous_crashes > 0) {
            return INT64_MAX;
        }
        next_ns = load->since_ns + SLOW_LOAD_NS > next_ns ? load->since_ns + SLOW_LOAD_NS : next_ns;
    }
    return count_loads(worker) < WORKER_MAX_LOADS ? next_ns : INT64_MAX;
}

/* Sending. */

static int64_t begin_message(struct worker *worker, struct pack *pack, const char *type)
{
    message_begin(pack, type, ++worker->last_id);
    return worker->last_id;
}

static void send_message(struct worker *worker, struct pack *pack)
{
    pack_end(pack);
    link_send(worker->link, pack);
}

void worker_load(struct worker *worker, struct served_model *model)
{
    struct model_command *load = worker->loads;
    char snapshot[PATH_MAX];
    struct pack pack;

    while (load->model) {
        load++;
    }
    state_restore(worker->shared->state);
    state_snapshot_path(worker->shared->state, model->queue.model_id, snapshot);
    *load = (struct model_command){model, begin_message(worker, &pack, "load"), clock_ns()};
    pack_int(&pack, "model", model->queue.model_id);
    pack_string(&pack, "name", model->name);
    pack_int(&pack, "version", model->version);
    pack_string(&pack, "path", model->path);
    pack_string(&pack, "root", model->root);
    pack_string(&pack, "snapshot", snapshot);
    pack_bool(&pack, "small_weights", model->residency.small_weights);
    pack_bool(&pack, "waking", worker->kind != WORKER_REMOTE && model_is_waking(model));
    pack_map(&pack, "settings");
    settings_pack(&model->settings, &pack);
    pack_end(&pack);
    send_message(worker, &pack);
}

void worker_unload(struct worker *worker, struct served_model *model)
{
    struct pack pack;

    worker->unload =
        (struct model_command){model, begin_message(worker, &pack, "unload"), clock_ns()};
    pack_int(&pack, "model", model->queue.model_id);
    send_message(worker, &pack);
}

static int64_t limit_of_job(const struct worker *worker, const struct job *job)
{
    const struct served_model *model = model_of(job->queue);
    size_t limit_ms = model ? model->settings.max_run_ms : worker->shared->config->max_run_ms;

    /* Tuning runs a model many times over. */
    if (job->calls[0]->request.method == METHOD_TUNE) {
        limit_ms = size_max(limit_ms, worker->shared->config->load_timeout_ms);
    }
    /* With one thread, a run may take as many times longer. */
    return (int64_t)(limit_ms *
                     (job->charge.side_by_side ? worker_width(worker) : job_batches(job)));
}

static int64_t progress_interval_ns(const struct job *job)
{
    return job->limit_ms * NS_PER_MS / PROGRESS_PER_LIMIT;
}

/* A run may have begun up to one interval after the last notice. */
static int64_t job_deadline(const struct job *job)
{
    return job->state == JOB_PAUSED
               ? INT64_MAX
               : job->moved_ns + progress_interval_ns(job) + job->limit_ms * NS_PER_MS;
}

const struct job *worker_start_job(struct worker *worker, uint64_t idle)
{
    struct job *job = worker->in_hand;

    while (job->count > 0) {
        job++;
    }
    if (!job_take(job, worker->shared->scheduler, worker->slot, idle)) {
        return NULL;
    }
    worker->jobs++;
    job->state = JOB_RUNNING;
    job->had_company = false;
    job->moved_ns = clock_ns();
    job->limit_ms = limit_of_job(worker, job);
    job->memory_kills = job->calls[0]->crashes > 0 ? memory_kills() : SIZE_MAX;
    recount_jobs(worker);
    job_send(job, worker->link, ++worker->last_id, progress_interval_ns(job));
    return job;
}

void worker_pause_job(struct worker *worker, struct job *job)
{
    worker->asked_ns = clock_ns();
    job->state = JOB_PAUSING;
    job_send_notice(job, "pause");
}

void worker_resume_job(struct worker *worker, struct job *job)
{
    int64_t now_ns = clock_ns();

    job->moved_ns += now_ns - job->charge.paused_ns;
    job->state = JOB_RUNNING;
    preemption_resume(&job->charge, now_ns);
    recount_jobs(worker);
    job_send_notice(job, "resume");
}

static void kill_worker(struct worker *worker, enum worker_end_reason why)
{
    worker->end_reason = why;
    worker->phase = WORKER_ENDING;
    link_kill(worker->link);
}

void worker_end(struct worker *worker)
{
    if (worker->phase == WORKER_UP && !worker_is_loading(worker) && worker->job_count == 0) {
        worker->end_reason = END_IDLE;
        worker->phase = WORKER_ENDING;
        worker->since_ns = clock_ns();
        link_stop(worker->link);
    } else if (worker->phase == WORKER_UP || worker->phase == WORKER_STARTING) {
        kill_worker(worker, END_IDLE);
    }
}

/* Receiving. */

static void log_arrival(const struct worker *worker)
{
    int64_t threads = worker->hello.threads;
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
    if (!hello_read(&worker->hello, answer)) {
        return false;
    }
    worker->phase = WORKER_UP;
    worker->came_up = true;
    worker->was_ever_up = true;
    worker->failed_starts = 0;
    log_arrival(worker);
    worker->events->came_up(worker);
    return true;
}

static bool has_lost_device(const msgpack_object *answer)
{
    bool lost = false;

    return unpack_bool(unpack_find(answer, "lost"), &lost) && lost;
}

/* As in a crash, either a job or a new model beside it may be the cause. */
static void lose_device(struct worker *worker, const struct job *job)
{
    const char *how = "a device error";

    log_error("worker %u has lost its device", worker->id);
    if (!loads_new_model(worker)) {
        worker->events->job_crashed(worker, job, how);
    }
    FOR_EACH_LOAD (load, worker) {
        worker->events->load_crashed(worker, load->model, CRASH_AMBIGUOUS, how);
    }
    kill_worker(worker, END_IDLE);
}

static opd_status finish_job(struct worker *worker, struct job *job, const msgpack_object *answer,
                             const opd_error *failure, opd_error *error)
{
    if (has_lost_device(answer)) {
        lose_device(worker, job);
    }
    worker->events->job_answered(worker, job, answer);
    if (failure->status != OPD_OK) {
        job_fail(job, failure);
    } else if (job_finish(job, worker->same_plugins, answer, error)) {
        return error->status;
    } else {
        worker->compute_us += job->compute_us;
    }
    worker->busy_ns += charge_used_ns(&job->charge, clock_ns());
    recount_jobs(worker);
    return OPD_OK;
}

static struct served_model *end_command(struct model_command *command)
{
    struct served_model *model = command->model;

    command->model = NULL;
    return model;
}

static opd_status take_job_message(struct worker *worker, struct job *job,
                                   const struct link_message *message, opd_error *error)
{
    if (message_is(message, "progress")) {
        job->moved_ns = job->state == JOB_PAUSED ? job->charge.paused_ns : clock_ns();
        return OPD_OK;
    }
    if (message_is(message, "paused") && job->state == JOB_PAUSING) {
        job->state = JOB_PAUSED;
        preemption_pause(&job->charge, clock_ns());
        recount_jobs(worker);
        return OPD_OK;
    }
    if (message_is(message, "data")) {
        return job_take_data(job, message, error);
    }
    if (message_is(message, "reserve")) {
        return job_reserve(job, message, error);
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it sent a message of no known type");
}

static opd_status take_message(struct worker *worker, const struct link_message *message,
                               opd_error *error)
{
    const msgpack_object *answer = &message->unpacked.data;
    int64_t id = message_count(message, "id");
    bool is_answer = !message_field(message, "type");
    opd_error failure;

    failure.status = unpack_failure(answer, &failure);
    FOR_EACH_JOB (job, worker) {
        if (id == job->id) {
            return is_answer ? finish_job(worker, job, answer, &failure, error)
                             : take_job_message(worker, job, message, error);
        }
    }
    if (is_answer && !worker->came_up && id == HELLO_ID) {
        return finish_hello(worker, answer)
                   ? OPD_OK
                   : OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the answer to hello is malformed");
    }
    FOR_EACH_LOAD (load, worker) {
        bool had_other_work = worker->job_count > 0 || worker->phase == WORKER_ENDING;

        if (!is_answer || id != load->id) {
            continue;
        }
        /* Otherwise the job may be the cause, and the worker's end settles that. */
        if (!has_lost_device(answer) || !had_other_work) {
            worker->events->loaded(worker, end_command(load), answer, &failure);
        }
        return OPD_OK;
    }
    if (is_answer && worker->unload.model && id == worker->unload.id) {
        worker->events->unloaded(worker, end_command(&worker->unload));
        return OPD_OK;
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it answered what was not asked");
}

static void on_message(void *context, const struct link_message *message)
{
    struct worker *worker = context;
    opd_error error;

    if (take_message(worker, message, &error)) {
        log_error("worker %u broke the protocol: %s", worker->id, error.message);
        kill_worker(worker, END_NONE);
    }
}

/* Ending and starting. */

static void schedule_start(struct worker *worker, bool came_up)
{
    int64_t now_ns = clock_ns();
    bool early = !came_up || now_ns - worker->since_ns < LONG_LIFE_NS;
    size_t delay_ms = early ? (size_t)FIRST_DELAY_MS << size_min(worker->early_deaths, 16) : 0;

    worker->early_deaths = early ? worker->early_deaths + 1 : 0;
    delay_ms = size_min(delay_ms,
                        came_up ? LONGEST_DELAY_MS : start_limits[worker->kind].longest_delay_ms);
    worker->since_ns = now_ns + (int64_t)delay_ms * NS_PER_MS;
}

/* A worker that stays away for the same reason is logged once. */
static void fail_start(struct worker *worker, const char *why)
{
    bool known = worker->failed_starts > 0 && strcmp(worker->start_error.message, why) == 0;

    log_write(known ? OPD_LOG_DEBUG : OPD_LOG_ERROR, "worker %u cannot start: %s", worker->id, why);
    opd_error_set(&worker->start_error, OPD_UNAVAILABLE, "%s", why);
    worker->failed_starts++;
    schedule_start(worker, false);
}

static void end_start(struct worker *worker, const struct link_end *end)
{
    bool hung = worker->end_reason == END_START_HUNG;
    opd_error why;

    if (hung) {
        opd_error_set(&why, OPD_UNAVAILABLE, "it hung for %zu ms (--start-timeout-ms)",
                      worker->shared->config->start_timeout_ms);
    } else {
        opd_error_set(&why, OPD_UNAVAILABLE, "it ended with %s", end->how);
    }
    if (end->plugin && worker->kind != WORKER_REMOTE && (hung || end->cause != LINK_LOST) &&
        quarantine_add(&worker->shared->quarantine, end->plugin, why.message)) {
        worker->since_ns = clock_ns();
        return;
    }
    fail_start(worker, end->complaint ? end->complaint : why.message);
    /* One that exits of its own accord, and never did better, would do so again. */
    if (end->cause == LINK_EXITED && !worker->was_ever_up) {
        worker->failed_starts = start_limits[worker->kind].starts;
    }
}

/* Either a job or a new model beside it may be the cause, even of a hang: a load can hold up a
 * job. That death is not held against the job; the model soon loads alone, so there are few. Nor is
 * one held against a paused job. Those that ran side by side each get a second try, alone. */
static void end_jobs(struct worker *worker, const struct link_end *end, const char *how)
{
    bool crashed = worker->end_reason == END_NONE && end->cause != LINK_LOST;
    bool hung = worker->end_reason == END_JOB_HUNG;
    bool ambiguous = (crashed || hung) && loads_new_model(worker);
    bool only = count_unpaused(worker) == 1;
    opd_error error;

    FOR_EACH_JOB (job, worker) {
        if (job->state == JOB_PAUSED || (hung && job->id != worker->hung_id)) {
            continue;
        }
        opd_error_set(&error, crashed || hung ? OPD_WORKER_CRASHED : OPD_UNAVAILABLE,
                      "the request ran twice, and its worker ended both times, last with %s", how);
        /* Clients send again what was `unavailable`, which would end two more workers each time. */
        if (end->killed && worker->end_reason == END_NONE && worker->kind != WORKER_REMOTE &&
            !worker_is_loading(worker) && worker->job_count == 1 &&
            memory_kills() > job->memory_kills) {
            error.status = OPD_TOO_LARGE;
            error_append(&error, ", for lack of memory");
        }
        if ((hung || (crashed && only)) && !ambiguous) {
            worker->events->job_crashed(worker, job, how);
        }
        job_retry(job, ambiguous ? NULL : &error);
    }
    FOR_EACH_JOB (job, worker) {
        job_requeue(job);
    }
}

static void end_loads(struct worker *worker, const struct link_end *end, bool had_other_work,
                      const char *how)
{
    bool crashed = worker->end_reason == END_NONE && end->cause != LINK_LOST;

    FOR_EACH_LOAD (load, worker) {
        if ((worker->end_reason == END_LOAD_HUNG && load->id == worker->hung_id) ||
            (crashed && !had_other_work)) {
            worker->events->load_crashed(worker, load->model, CRASH_BY_LOAD, how);
        } else if (crashed || worker->end_reason == END_JOB_HUNG) {
            worker->events->load_crashed(worker, load->model, CRASH_AMBIGUOUS, how);
        } else if (worker->end_reason == END_NONE && end->killed) {
            worker->events->load_crashed(worker, load->model, CRASH_KILLED, how);
        }
    }
}

static void end_after_start(struct worker *worker, const struct link_end *end, bool unloading)
{
    bool had_other_work = worker->job_count > 0 || unloading || count_loads(worker) > 1;
    bool job_hung = worker->end_reason == END_JOB_HUNG;
    int64_t limit_ms = (int64_t)worker->shared->config->load_timeout_ms;
    const char *how = end->how;
    char hang[96];

    FOR_EACH_JOB (job, worker) {
        limit_ms = job->id == worker->hung_id ? job->limit_ms : limit_ms;
    }
    if (job_hung || worker->end_reason == END_LOAD_HUNG) {
        (void)snprintf(hang, sizeof hang, "a hang of %" PRId64 " ms (%s)", limit_ms,
                       job_hung ? "max_run_ms" : "--load-timeout-ms");
        how = hang;
    }
    log_error("worker %u ended with %s", worker->id, how);
    end_jobs(worker, end, how);
    end_loads(worker, end, had_other_work, how);
    schedule_start(worker, true);
}

static void on_ended(void *context, const struct link_end *end)
{
    struct worker *worker = context;
    bool unloading = end_command(&worker->unload);
    opd_error error;

    worker->link = NULL;
    worker->phase = WORKER_DOWN;
    worker->events->went_down(worker);
    if (worker->shared->scheduler->phase == PHASE_CLOSING ||
        (worker->dismissed && worker->job_count == 0)) {
        if (!end->clean && end->cause != LINK_LOST) {
            log_warning("worker %u ended with %s", worker->id, end->how);
        }
        opd_error_set(&error, OPD_UNAVAILABLE, "the daemon is stopping");
        FOR_EACH_JOB (job, worker) {
            job_fail(job, &error);
        }
    } else if (worker->came_up) {
        end_after_start(worker, end, unloading);
    } else {
        end_start(worker, end);
    }
    FOR_EACH_LOAD (load, worker) {
        (void)end_command(load);
    }
    worker->job_count = 0;
    worker->came_up = false;
}

static void start(struct worker *worker, int64_t now_ns)
{
    static const struct link_events events = {on_message, on_ended};
    struct link_target target = {.id = worker->id,
                                 .remote = worker->kind == WORKER_REMOTE,
                                 .address = worker->address,
                                 .slot = worker->slot,
                                 .threads = worker->thread_quota,
                                 .retry = worker->failed_starts > 0};
    opd_error error;
    struct pack pack;

    /* A remote worker is dialled for as long as it is away. */
    worker->restarts +=
        worker->since_ns != 0 && (worker->kind != WORKER_REMOTE || worker->failed_starts == 0);
    worker->since_ns = now_ns;
    worker->end_reason = END_NONE;
    worker->quiet_until_ns = 0;
    worker->generation = worker->shared->generation;
    worker->link = open_link(worker->shared, &target, &events, worker, &error);
    if (!worker->link) {
        fail_start(worker, error.message);
        worker->events->went_down(worker);
        return;
    }
    worker->phase = WORKER_STARTING;
    worker->last_id = HELLO_ID - 1;
    (void)begin_message(worker, &pack, "hello");
    send_message(worker, &pack);
}

/* Deadlines. */

static int64_t command_deadline(const struct worker *worker, const struct model_command *command)
{
    int64_t limit_ns = (int64_t)worker->shared->config->load_timeout_ms * NS_PER_MS;

    return command->model ? command->since_ns + limit_ns : INT64_MAX;
}

static int64_t commands_deadline(const struct worker *worker)
{
    int64_t due_ns = command_deadline(worker, &worker->unload);

    FOR_EACH_LOAD (load, worker) {
        due_ns = time_min(due_ns, command_deadline(worker, load));
    }
    return due_ns;
}

static int64_t jobs_deadline(const struct worker *worker)
{
    int64_t due_ns = INT64_MAX;

    FOR_EACH_JOB (job, worker) {
        due_ns = time_min(due_ns, job_deadline(job));
    }
    return due_ns;
}

static void kill_for_hang(struct worker *worker, int64_t now_ns)
{
    enum worker_end_reason why = END_IDLE;

    FOR_EACH_LOAD (load, worker) {
        if (now_ns >= command_deadline(worker, load)) {
            why = END_LOAD_HUNG;
            worker->hung_id = load->id;
        }
    }
    FOR_EACH_JOB (job, worker) {
        if (now_ns >= job_deadline(job)) {
            why = END_JOB_HUNG;
            worker->hung_id = job->id;
        }
    }
    kill_worker(worker, why);
}

/* A hung load lets the jobs beside it finish. Leaving may take as long as starting. */
static int64_t deadline(const struct worker *worker)
{
    if (worker->phase == WORKER_DOWN) {
        return worker->dismissed ? INT64_MAX : worker->since_ns;
    }
    if (worker->phase == WORKER_UP) {
        return worker->job_count > 0 ? jobs_deadline(worker) : commands_deadline(worker);
    }
    if (worker->phase == WORKER_STARTING || worker->end_reason == END_IDLE) {
        return worker->since_ns + (int64_t)worker->shared->config->start_timeout_ms * NS_PER_MS;
    }
    return INT64_MAX;
}

void worker_tend(struct worker *worker, int64_t now_ns)
{
    if (worker->dismissed && worker->job_count == 0) {
        worker_end(worker);
    }
    if (worker->phase == WORKER_UP) {
        FOR_EACH_JOB (job, worker) {
            job_cancel_unawaited(job);
        }
    }
    if (now_ns < deadline(worker)) {
        return;
    }
    if (worker->phase == WORKER_DOWN) {
        start(worker, now_ns);
    } else if (worker->phase == WORKER_STARTING) {
        kill_worker(worker, END_START_HUNG);
    } else if (worker->phase == WORKER_ENDING) {
        link_kill(worker->link);
    } else {
        kill_for_hang(worker, now_ns);
    }
}

int64_t worker_due_ns(const struct worker *worker, int64_t now_ns)
{
    int64_t due_ns = deadline(worker);

    if (worker->phase == WORKER_ENDING && due_ns <= now_ns) {
        return INT64_MAX;
    }
    return worker->quiet_until_ns > now_ns ? time_min(due_ns, worker->quiet_until_ns) : due_ns;
}

bool worker_takes_jobs(const struct worker *worker, int64_t now_ns)
{
    return worker->phase == WORKER_UP && !worker->dismissed && !worker->link->leaving &&
           now_ns >= worker->quiet_until_ns && now_ns < commands_deadline(worker) &&
           !(worker->job_count > 0 && worker_has_accelerator(worker));
}

size_t worker_width(const struct worker *worker)
{
    int64_t threads = worker->hello.threads;

    return threads < 1 || threads > LINK_MAX_JOBS / 2 || worker_has_accelerator(worker)
               ? 1
               : (size_t)threads;
}

/* Queries. */

bool worker_is_expected(const struct worker *worker)
{
    return worker->failed_starts < start_limits[worker->kind].starts;
}

bool worker_is_new(const struct worker *worker)
{
    return worker->kind != WORKER_REMOTE && !worker->was_ever_up && worker->failed_starts == 0;
}

bool worker_has_device(const struct worker *worker, const char *device)
{
    const char *own = worker->hello.device;

    return !device || !device[0] || !own[0] || strcmp(device, own) == 0;
}

bool worker_has_accelerator(const struct worker *worker)
{
    return !worker_has_device(worker, "cpu");
}

static const char *state_name(const struct worker *worker)
{
    if (worker->phase == WORKER_UP) {
        return "ready";
    }
    return worker->phase == WORKER_STARTING && worker_is_expected(worker) ? "starting" : "down";
}

void worker_pack(const struct worker *worker, size_t model_count, struct pack *pack)
{
    pack_int(pack, "id", worker->id);
    if (worker->link && worker->link->pid) {
        pack_int(pack, "pid", worker->link->pid);
    } else {
        pack_nil(pack, "pid");
    }
    pack_string(pack, "address", worker->address);
    hello_pack(&worker->hello, pack);
    pack_string(pack, "state", state_name(worker));
    pack_string(pack, "error", worker->failed_starts > 0 ? worker->start_error.message : NULL);
    pack_int(pack, "restarts", worker->restarts);
    pack_int(pack, "models", (int64_t)model_count);
    pack_int(pack, "jobs", worker->jobs);
    pack_int(pack, "compute_us", worker->compute_us);
}

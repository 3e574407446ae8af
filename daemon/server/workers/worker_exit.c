#include "daemon/server/workers/worker_exit.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/memory_limit.h"
#include "daemon/base/size.h"
#include "proto/util/text.h"

enum {
    LONG_LIFE_NS = 1000000000, /* a worker that lived so long is replaced at once */
    FIRST_DELAY_MS = 10,
    LONGEST_DELAY_MS = 320, /* for a worker that came up before it died */
};

/* For a worker that does not come up. */
static const size_t longest_delays_ms[] = {
    [WORKER_CPU] = 5120,
    [WORKER_GPU] = 40960, /* each start loads the vendor's libraries */
    [WORKER_REMOTE] = 2560,
};

static void schedule_start(struct worker *worker, bool came_up)
{
    int64_t now_ns = clock_ns();
    bool early = !came_up || now_ns - worker->since_ns < LONG_LIFE_NS;
    size_t delay_ms = early ? (size_t)FIRST_DELAY_MS << size_min(worker->early_deaths, 16) : 0;

    worker->early_deaths = early ? worker->early_deaths + 1 : 0;
    delay_ms = size_min(delay_ms, came_up ? LONGEST_DELAY_MS : longest_delays_ms[worker->kind]);
    worker->since_ns = now_ns + (int64_t)delay_ms * NS_PER_MS;
}

/* A worker that stays away for the same reason is logged once. */
void worker_fail_start(struct worker *worker, const char *why)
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
    worker_fail_start(worker, end->complaint ? end->complaint : why.message);
    /* One that exits of its own accord, and never did better, would do so again. */
    if (end->cause == LINK_EXITED && !worker->was_ever_up) {
        worker->failed_starts = worker_most_failed_starts(worker);
    }
}

static bool has_stopped(const struct job *job)
{
    return job->state == JOB_PAUSED && !job->passable;
}

/* Either a job or a new model beside it may be the cause, even of a hang: a load can hold up a
 * job. That death is not held against the job; the model soon loads alone, so there are few. Nor is
 * one held against a paused job. Those that ran side by side each get a second try, alone. */
static void end_jobs(struct worker *worker, const struct link_end *end, const char *how)
{
    bool crashed = worker->end_reason == END_NONE && end->cause != LINK_LOST;
    bool hung = worker->end_reason == END_JOB_HUNG;
    bool ambiguous = (crashed || hung) && worker_loads_new_model(worker);
    size_t running = 0;
    opd_error error;

    FOR_EACH_JOB (job, worker) {
        running += !has_stopped(job);
    }
    FOR_EACH_JOB (job, worker) {
        if (has_stopped(job) || (hung && job->id != worker->hung_id)) {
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
        if ((hung || (crashed && running == 1)) && !ambiguous) {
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
    bool had_other_work = worker->job_count > 0 || unloading || worker_count_loads(worker) > 1;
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

void worker_on_ended(void *context, const struct link_end *end)
{
    struct worker *worker = context;
    bool unloading = model_command_end(&worker->unload);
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
        (void)model_command_end(load);
    }
    worker->job_count = 0;
    worker->came_up = false;
}

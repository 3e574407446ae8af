#include "daemon/server/workers/worker_lifecycle.h"

#include "daemon/base/clock.h"
#include "daemon/server/workers/open_link.h"
#include "daemon/server/workers/worker_exit.h"
#include "daemon/server/workers/worker_receive.h"
#include "daemon/server/workers/worker_send.h"

static void start(struct worker *worker, int64_t now_ns)
{
    static const struct link_events events = {worker_on_message, worker_on_ended};
    struct link_target target = {.id = worker->id,
                                 .remote = worker->kind == WORKER_REMOTE,
                                 .address = worker->address,
                                 .slot = worker->slot,
                                 .threads = worker->thread_quota,
                                 .retry = worker->failed_starts > 0};
    opd_error error;

    /* A remote worker is dialled for as long as it is away. */
    worker->restarts +=
        worker->since_ns != 0 && (worker->kind != WORKER_REMOTE || worker->failed_starts == 0);
    worker->since_ns = now_ns;
    worker->end_reason = END_NONE;
    worker->quiet_until_ns = 0;
    worker->generation = worker->shared->generation;
    worker->link = open_link(worker->shared, &target, &events, worker, &error);
    if (!worker->link) {
        worker_fail_start(worker, error.message);
        worker->events->went_down(worker);
        return;
    }
    worker->phase = WORKER_STARTING;
    worker_greet(worker);
}

void worker_end(struct worker *worker)
{
    if (worker->phase == WORKER_UP && !worker_is_loading(worker) && worker->job_count == 0) {
        worker->end_reason = END_IDLE;
        worker->phase = WORKER_ENDING;
        worker->since_ns = clock_ns();
        link_stop(worker->link);
    } else if (worker->phase == WORKER_UP || worker->phase == WORKER_STARTING) {
        worker_kill(worker, END_IDLE);
    }
}

/* Deadlines. */

/* A run may have begun up to one interval after the last notice. */
static int64_t job_deadline(const struct job *job)
{
    return job->state == JOB_PAUSED
               ? INT64_MAX
               : job->moved_ns + job_progress_ns(job) + job->limit_ms * NS_PER_MS;
}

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
    worker_kill(worker, why);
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
        worker_kill(worker, END_START_HUNG);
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

#include "daemon/server/workers/worker_receive.h"

#include <inttypes.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/server/scheduler/preemption.h"
#include "proto/msgpack/unpack.h"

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
    if (!worker_loads_new_model(worker)) {
        worker->events->job_crashed(worker, job, how);
    }
    FOR_EACH_LOAD (load, worker) {
        worker->events->load_crashed(worker, load->model, CRASH_AMBIGUOUS, how);
    }
    worker_kill(worker, END_IDLE);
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
    worker_recount_jobs(worker);
    return OPD_OK;
}

static opd_status take_job_message(struct worker *worker, struct job *job,
                                   const struct link_message *message, opd_error *error)
{
    if (message_is(message, "progress")) {
        job->moved_ns = job->state == JOB_PAUSED ? job->charge.paused_ns : clock_ns();
        return OPD_OK;
    }
    if (message_is(message, "paused") || message_is(message, "passable")) {
        job->passable = message_is(message, "passable");
        if (job->state == JOB_PAUSING) {
            job->state = JOB_PAUSED;
            preemption_pause(&job->charge, clock_ns());
            worker_recount_jobs(worker);
        }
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
    if (is_answer && !worker->came_up && id == WORKER_HELLO_ID) {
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
            worker->events->loaded(worker, model_command_end(load), answer, &failure);
        }
        return OPD_OK;
    }
    if (is_answer && worker->unload.model && id == worker->unload.id) {
        worker->events->unloaded(worker, model_command_end(&worker->unload));
        return OPD_OK;
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it answered what was not asked");
}

void worker_on_message(void *context, const struct link_message *message)
{
    struct worker *worker = context;
    opd_error error;

    if (take_message(worker, message, &error)) {
        log_error("worker %u broke the protocol: %s", worker->id, error.message);
        worker_kill(worker, END_NONE);
    }
}

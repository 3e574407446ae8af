#include "daemon/server/workers/worker.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/server/models/residency.h"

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

void worker_kill(struct worker *worker, enum worker_end_reason why)
{
    worker->end_reason = why;
    worker->phase = WORKER_ENDING;
    link_kill(worker->link);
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

/* Those that run divide its time. */
void worker_recount_jobs(struct worker *worker)
{
    size_t running =
        worker_count_jobs(worker, JOB_RUNNING) + worker_count_jobs(worker, JOB_PAUSING);
    int64_t now_ns = clock_ns();

    worker->job_count = running + worker_count_jobs(worker, JOB_PAUSED);
    FOR_EACH_JOB (job, worker) {
        job->had_company |= worker->job_count > 1;
        charge_set_sharers(&job->charge, job->state == JOB_PAUSED ? 0 : running, now_ns);
    }
}

size_t worker_count_loads(const struct worker *worker)
{
    size_t count = 0;

    FOR_EACH_LOAD (load, worker) {
        count++;
    }
    return count;
}

bool worker_loads_new_model(const struct worker *worker)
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
        int64_t slow_ns = load->since_ns + RESIDENCY_SLOW_LOAD_NS;

        next_ns = slow_ns > next_ns ? slow_ns : next_ns;
    }
    return worker_count_loads(worker) < WORKER_MAX_LOADS ? next_ns : INT64_MAX;
}

struct served_model *model_command_end(struct model_command *command)
{
    struct served_model *model = command->model;

    command->model = NULL;
    return model;
}

/* Queries. */

unsigned worker_most_failed_starts(const struct worker *worker)
{
    return worker->kind == WORKER_REMOTE ? 1 : 3;
}

size_t worker_width(const struct worker *worker)
{
    int64_t threads = worker->hello.threads;

    return threads < 1 || threads > LINK_MAX_JOBS / 2 || worker_has_accelerator(worker)
               ? 1
               : (size_t)threads;
}

bool worker_is_expected(const struct worker *worker)
{
    return worker->failed_starts < worker_most_failed_starts(worker);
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

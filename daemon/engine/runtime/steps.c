/* The host and the device take turns. Work for the device is queued, and the host waits for all of
 * it before a step of its own: that step may read a download, or reuse the memory of an upload. */
#include "daemon/engine/steps.h"

#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/memory.h"
#include "daemon/engine/move.h"
#include "daemon/registry/team.h"

/* Less work than this is over before a sleeping thread has woken. */
#define LEAST_TEAM_NS 30000.0

/* ---- Kernels, wherever they run ---- */

/* Packs from the inputs as they are now, through a contiguous copy where they lie otherwise. */
static opd_status repack_and_run(struct program *program, const struct step *step,
                                 struct task *task, opd_error *error)
{
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < step->input_count; i++) {
        if (call_packs(&task->call, i)) {
            opd_tensor from = program_operand(program, &step->inputs[i]);
            const struct value *value = step->inputs[i].slot->value;

            task->tensors[i].data = from.data;
            if (need_met((struct need){order_contiguous(from.rank), OPD_DENSE}, &value->base,
                         from.strides)) {
                continue;
            }
            task->tensors[i].data = memory_allocate(value_bytes(value));
            if (task->tensors[i].data) {
                move_tensor(task->call.host, &task->tensors[i], &from);
            } else {
                status = FAIL_NO_MEMORY(error);
            }
        }
    }
    status = status ? status : call_once(&task->call, error);
    for (size_t i = 0; i < step->input_count; i++) {
        if (call_packs(&task->call, i)) {
            if (task->tensors[i].data != program_operand(program, &step->inputs[i]).data) {
                memory_free(task->tensors[i].data);
            }
            task->tensors[i].data = NULL;
        }
    }
    return status;
}

bool step_is_data_dependent(const struct step *step)
{
    return step->action == ACTION_KERNEL &&
           (step->node->declaration->table.flags & OPD_OPERATOR_DATA_DEPENDENT);
}

static opd_status check_bounds(const struct step *step, const struct task *task, opd_error *error)
{
    for (size_t i = 0; i < step->output_count; i++) {
        const opd_value *bound = step->node->base.outputs[i];

        for (int axis = 0; axis < bound->rank; axis++) {
            if ((uint64_t)task->call.outputs[i]->shape[axis] > (uint64_t)bound->shape[axis]) {
                opd_error_set(error, OPD_INTERNAL, "its kernel passed the output's upper bound");
                return node_blame(step->node, error);
            }
        }
    }
    return OPD_OK;
}

static opd_status run_kernel(struct program *program, const struct step *step, struct task *task,
                             opd_error *error)
{
    bool shrinks = step_is_data_dependent(step);

    for (size_t i = 0; shrinks && i < step->output_count; i++) {
        memcpy(task->call.outputs[i]->shape, step->node->base.outputs[i]->shape,
               sizeof task->tensors->shape);
    }
    opd_status status =
        task->repacks ? repack_and_run(program, step, task, error) : call_run(&task->call, error);
    return !status && shrinks ? check_bounds(step, task, error) : status;
}

/* ---- The host ---- */

static opd_status run_on_host(struct program *program, const struct step *step, struct task *task,
                              opd_error *error)
{
    const opd_host *host = program->plan->problem.host;

    if (step->action == ACTION_KERNEL) {
        return run_kernel(program, step, task, error);
    }
    if (step->action == ACTION_MOVE && !task->moves) {
        move_cast(host, task->call.outputs[0], &task->tensors[0]);
    }
    for (size_t i = 0; task->moves && i < step->input_count; i++) {
        if (task->offsets[i] >= 0) {
            move_run(&task->moves[i], host, (char *)task->call.outputs[0]->data + task->offsets[i],
                     task->tensors[i].data);
        }
    }
    return OPD_OK;
}

/* Where a run has got to. */
struct progress {
    struct program *program;
    size_t next;
    size_t end; /* of the steps that run in one team, or of one step that cannot */
    opd_status status;
    opd_error *error;
};

static void run_stretch(void *context)
{
    struct progress *progress = context;
    struct program *program = progress->program;
    int64_t now = clock_ns();

    for (; !progress->status && progress->next < progress->end; progress->next++) {
        struct step *step = program->plan->steps[progress->next];

        progress->status =
            run_on_host(program, step, &program->tasks[progress->next], progress->error);
        step->start_ns = now;
        now = clock_ns();
        step->time_ns = now - step->start_ns;
    }
}

static bool is_idle(const struct step *step)
{
    return step->action == ACTION_VIEW || step->action == ACTION_SCATTER;
}

static bool takes_pool(const struct step *step)
{
    return step->action == ACTION_KERNEL &&
           (step->candidate.kernel->table.flags & OPD_KERNEL_PTHREADPOOL);
}

static bool fits_team(const struct step *step)
{
    return is_idle(step) || (!step->on_device && !takes_pool(step));
}

static void advance_on_host(struct progress *progress)
{
    const struct plan *plan = progress->program->plan;
    double cost = 0;

    for (progress->end = progress->next;
         progress->end < plan->step_count && fits_team(plan->steps[progress->end]);
         progress->end++) {
        cost += plan->steps[progress->end]->candidate.cost;
    }
    if (progress->end == progress->next) {
        progress->end++;
        team_note_woken();
    }
    if (cost < LEAST_TEAM_NS) {
        run_stretch(progress);
    } else {
        team_run(plan->problem.host, run_stretch, progress, progress->end == plan->step_count);
    }
}

/* ---- The device ---- */

static opd_status queue_moves(struct offload *offload, const struct step *step,
                              const struct task *task, opd_error *error)
{
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < step->input_count; i++) {
        opd_tensor part = *task->call.outputs[0];

        if (task->offsets[i] >= 0) {
            memcpy(part.shape, task->tensors[i].shape, sizeof part.shape);
            part.data = (char *)part.data + task->offsets[i];
            status = DRIVE(offload->device, move, offload->work, &part, &task->tensors[i], error);
        }
    }
    return status;
}

static opd_status queue_transfer(struct offload *offload, const struct step *step,
                                 const struct task *task, opd_error *error)
{
    struct slot *source = step->inputs->slot;
    void *to = task->call.outputs[0]->data;
    const void *from = task->tensors[0].data;
    size_t bytes = slot_bytes(source);

    if (bytes == 0) {
        return OPD_OK;
    }
    if (source->site & SITE_DEVICE) {
        return DRIVE(offload->device, download, offload->work, to, from, bytes, error);
    }
    if (slot_root(source)->source) {
        return DRIVE(offload->device, upload, offload->work, to, from, bytes, error);
    }
    /* A view of a constant is not in pinned memory. */
    opd_status status = offload_settle(offload, error);
    return status ? status : DRIVE(offload->device, upload, NULL, to, from, bytes, error);
}

static opd_status queue_step(struct program *program, struct offload *offload, size_t index,
                             opd_error *error)
{
    const struct step *step = program->plan->steps[index];
    struct task *task = &program->tasks[index];
    opd_status status = task->uses_host ? offload_settle(offload, error) : OPD_OK;

    if (status || is_idle(step)) {
        return status;
    }
    offload->queued = true;
    if (step->action == ACTION_KERNEL) {
        task->call.stream = offload->work;
        return run_kernel(program, step, task, error);
    }
    return step->action == ACTION_TRANSFER ? queue_transfer(offload, step, task, error)
                                           : queue_moves(offload, step, task, error);
}

static opd_status time_step(struct program *program, struct offload *offload, size_t index,
                            opd_error *error)
{
    const struct device *device = offload->device;
    struct step *step = program->plan->steps[index];
    void **ticks = offload->ticks;

    step->start_ns = clock_ns();
    opd_status status = DRIVE(device, event_mark, ticks[0], offload->work, error);
    status = status ? status : queue_step(program, offload, index, error);
    status = status ? status : DRIVE(device, event_mark, ticks[1], offload->work, error);
    status = status ? status : DRIVE(device, event_finish, ticks[1], error);
    return status ? status
                  : DRIVE(device, event_interval, ticks[0], ticks[1], &step->time_ns, error);
}

static void advance_on_device(struct progress *progress, struct offload *offload, bool timed)
{
    struct program *program = progress->program;
    const struct task *task = &program->tasks[progress->next];

    if (timed) {
        progress->status = time_step(program, offload, progress->next++, progress->error);
    } else if (task->recording) {
        offload->queued = true;
        progress->status =
            DRIVE(offload->device, replay, offload->work, task->recording, progress->error);
        progress->next = task->recorded_end;
    } else {
        progress->status = queue_step(program, offload, progress->next++, progress->error);
    }
}

static bool is_recordable(const struct program *program, size_t index)
{
    const struct step *step = program->plan->steps[index];
    const struct task *task = &program->tasks[index];

    if (!step->on_device || step->action != ACTION_KERNEL) {
        return step->on_device && (step->action == ACTION_MOVE || step->action == ACTION_PLACE);
    }
    return !task->uses_host && !step_is_data_dependent(step) &&
           !(task->call.kernel->flags & OPD_KERNEL_UNRECORDED);
}

static opd_status record_stretch(struct program *program, struct offload *offload, size_t first,
                                 size_t end, opd_error *error)
{
    const struct device *device = offload->device;
    void *recording = NULL;
    opd_error later;
    opd_status status = DRIVE(device, record_begin, offload->work, error);

    if (status) {
        return status;
    }
    for (size_t i = first; !status && i < end; i++) {
        status = queue_step(program, offload, i, error);
    }
    opd_status ended =
        DRIVE(device, record_end, offload->work, &recording, status ? &later : error);
    if (status && !ended) {
        DRIVE(device, recording_free, recording);
    } else if (!ended) {
        program->tasks[first].recording = recording;
        program->tasks[first].recorded_end = end;
    }
    return status ? status : ended;
}

void steps_record(struct program *program, struct offload *offload)
{
    const struct plan *plan = program->plan;
    opd_error error;

    if (!plan->uses_device || !offload->device->driver->replay || !program->has_run ||
        program->recorded) {
        return;
    }
    program->recorded = true;
    for (size_t first = plan->gather_count, end; first < plan->step_count; first = end) {
        end = first + 1;
        if (!is_recordable(program, first)) {
            continue;
        }
        while (end < plan->step_count &&
               (is_recordable(program, end) || plan->steps[end]->action == ACTION_VIEW)) {
            end++;
        }
        if (record_stretch(program, offload, first, end, &error)) {
            log_warning("%zu steps on %s cannot be recorded, and are queued one by one: %s",
                        end - first, offload->device->name, error.message);
        }
    }
}

/* ---- Both ---- */

opd_status steps_run(struct program *program, struct offload *offload, bool timed, opd_error *error)
{
    const struct plan *plan = program->plan;
    struct progress progress = {program, plan->gather_count, 0, OPD_OK, error};

    while (!progress.status && progress.next < plan->step_count) {
        struct step *step = plan->steps[progress.next];

        if (is_idle(step)) {
            step->start_ns = clock_ns();
            step->time_ns = 0;
            progress.next++;
        } else if (step->on_device) {
            advance_on_device(&progress, offload, timed);
        } else {
            progress.status = offload_settle(offload, error);
            advance_on_host(&progress);
        }
    }
    program->has_run |= !progress.status;
    return progress.status;
}

opd_status steps_run_aside(struct program *program, opd_error *error)
{
    const struct plan *plan = program->plan;
    struct progress progress = {program, plan->gather_count, plan->step_count, OPD_OK, error};

    team_note_woken();
    run_stretch(&progress);
    program->has_run |= !progress.status;
    return progress.status;
}

#include "daemon/engine/execution.h"

#include <opd/tensor.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/engine/move.h"
#include "daemon/engine/steps.h"

opd_status execution_begin(struct execution *execution, struct program *program, opd_error *error)
{
    const struct plan *plan = program->plan;
    opd_status status = (execution->aside ? engine_enter_aside : engine_enter)(
        execution->engine, &program->bytes, &execution->lease, error);
    int64_t now = clock_ns();

    if (status) {
        return status;
    }
    execution->program = program;
    program_enter(program, execution->lease.host, execution->lease.device,
                  execution->engine->offload.arena.serial);
    for (size_t i = 0; i < plan->gather_count; i++) {
        plan->steps[i]->start_ns = now;
        plan->steps[i]->time_ns = 0;
    }
    return OPD_OK;
}

void execution_end(struct execution *execution)
{
    if (execution->unfinished) {
        struct offload *offload = &execution->engine->offload;
        opd_error ignored;

        (void)DRIVE(offload->device, stream_finish, offload->uploads, &ignored);
        (void)DRIVE(offload->device, stream_finish, offload->work, &ignored);
    }
    if (execution->program) {
        engine_leave(execution->engine, &execution->lease);
    }
    execution->program = NULL;
    execution->unfinished = false;
}

static opd_tensor rows_of(opd_tensor tensor, int64_t first, int64_t count)
{
    if (tensor.rank > 0) {
        tensor.data =
            (char *)tensor.data + first * tensor.strides[0] * (int64_t)opd_dtype_size(tensor.dtype);
        tensor.shape[0] = count;
    }
    return tensor;
}

/* The part of an input or an output that belongs to the samples which were gathered. */
static opd_tensor without_padding(const struct execution *execution, opd_tensor tensor)
{
    if (execution->samples) {
        int64_t batch = execution->program->plan->graph.inputs[0]->base.shape[0];

        tensor.shape[0] = tensor.shape[0] / batch * execution->samples;
    }
    return tensor;
}

/* ---- In ---- */

/* An input on its way to the device, which is dense there although its slot may have gaps. */
static opd_tensor staged_input(const struct step *step, const struct area *area)
{
    const struct slot *slot = step->outputs->slot;
    opd_tensor tensor = slot_tensor(slot);

    order_strides(slot->order, tensor.rank, tensor.shape, tensor.strides);
    tensor.data = area->data + step->staging;
    return tensor;
}

static opd_tensor gather_target(const struct execution *execution, size_t index)
{
    const struct step *step = execution->program->plan->steps[index];

    return step->on_device ? staged_input(step, &execution->lease.lane->inputs)
                           : execution->program->tasks[index].tensors[0];
}

void execution_fill(struct execution *execution, size_t input, int64_t first, int64_t count,
                    filler *fill, void *context)
{
    const struct plan *plan = execution->program->plan;

    for (size_t i = 0; i < plan->gather_count; i++) {
        if (plan->steps[i]->port == input) {
            opd_tensor to = rows_of(gather_target(execution, i), first, count);
            int64_t start = clock_ns();

            fill(context, &to);
            plan->steps[i]->time_ns += clock_ns() - start;
        }
    }
}

void execution_fill_zeros(struct execution *execution)
{
    static const uint64_t zero;

    for (size_t i = 0; i < execution->program->plan->gather_count; i++) {
        opd_tensor to = gather_target(execution, i);
        opd_tensor from = to;

        from.data = (void *)&zero;
        memset(from.strides, 0, sizeof from.strides);
        move_tensor(execution->engine->host, &to, &from);
    }
}

static opd_status upload(const struct execution *execution, const struct step *step,
                         const opd_tensor *to, opd_error *error)
{
    struct offload *offload = &execution->engine->offload;
    const struct device *device = offload->device;
    struct lane *lane = execution->lease.lane;
    opd_tensor landed = without_padding(execution, staged_input(step, &lane->landing));
    int64_t first;
    int64_t end;

    opd_tensor_span(&landed, &first, &end);
    opd_status status =
        DRIVE(device, upload, offload->uploads, landed.data, lane->inputs.data + step->staging,
              (size_t)end * opd_dtype_size(landed.dtype), error);
    status = status ? status : DRIVE(device, event_mark, lane->uploaded, offload->uploads, error);
    status = status ? status : DRIVE(device, stream_await, offload->work, lane->uploaded, error);
    offload->queued = true;
    return status ? status : DRIVE(device, move, offload->work, to, &landed, error);
}

/* The padding repeats the first sample, since a kernel may refuse what happens to lie there. */
static opd_status pad(const struct execution *execution, const struct step *step,
                      const opd_tensor *whole, opd_error *error)
{
    struct offload *offload = &execution->engine->offload;
    opd_tensor to = rows_of(*whole, execution->samples, whole->shape[0] - execution->samples);
    opd_tensor from = rows_of(*whole, 0, to.shape[0]);

    from.strides[0] = 0;
    if (step->on_device) {
        return DRIVE(offload->device, move, offload->work, &to, &from, error);
    }
    move_tensor(execution->engine->host, &to, &from);
    return OPD_OK;
}

static opd_status bring_in(const struct execution *execution, size_t index, opd_error *error)
{
    const struct step *step = execution->program->plan->steps[index];
    const opd_tensor *whole = execution->program->tasks[index].tensors;
    opd_tensor real = without_padding(execution, *whole);

    if (opd_tensor_bytes(whole) == 0) {
        return OPD_OK;
    }
    opd_status status = step->on_device ? upload(execution, step, &real, error) : OPD_OK;
    return !status && execution->samples ? pad(execution, step, whole, error) : status;
}

/* ---- Out ---- */

static size_t scatter_index(const struct plan *plan, size_t output)
{
    return plan->step_count - plan->graph.output_count + output;
}

/* With the strides that it has on the device. */
static opd_tensor staged_output(const struct execution *execution, size_t index)
{
    opd_tensor tensor = execution->program->tasks[index].tensors[0];
    int64_t first;
    int64_t end;

    opd_tensor_span(&tensor, &first, &end);
    tensor.data = execution->lease.lane->outputs.data +
                  execution->program->plan->steps[index]->staging +
                  (size_t)-first * opd_dtype_size(tensor.dtype);
    return tensor;
}

static opd_status bring_out(const struct execution *execution, size_t index, opd_error *error)
{
    struct offload *offload = &execution->engine->offload;
    opd_tensor from = without_padding(execution, execution->program->tasks[index].tensors[0]);
    int64_t element = (int64_t)opd_dtype_size(from.dtype);
    int64_t first;
    int64_t end;

    opd_tensor_span(&from, &first, &end);
    if (!execution->program->plan->steps[index]->on_device || first == end) {
        return OPD_OK;
    }
    offload->queued = true;
    return DRIVE(offload->device, download, offload->work,
                 (char *)staged_output(execution, index).data + first * element,
                 (char *)from.data + first * element, (size_t)((end - first) * element), error);
}

opd_tensor execution_output(const struct execution *execution, size_t output)
{
    const struct program *program = execution->program;
    const struct plan *plan = program->plan;
    size_t index = scatter_index(plan, output);
    const struct step *step = plan->steps[index];
    const struct slot *slot = step->inputs->slot;
    opd_tensor tensor =
        without_padding(execution, step->on_device ? staged_output(execution, index)
                                                   : program->tasks[index].tensors[0]);

    tensor.format = step->format;
    while (slot->source && (slot->source->step->action == ACTION_MOVE ||
                            slot->source->step->action == ACTION_TRANSFER)) {
        slot = slot->source->step->inputs->slot;
    }
    if (slot->source && step_is_data_dependent(slot->source->step)) {
        while (plan->steps[index] != slot->source->step) {
            index--;
        }
        memcpy(
            tensor.shape,
            program->tasks[index].call.outputs[slot->source - slot->source->step->outputs]->shape,
            sizeof tensor.shape);
    }
    return tensor;
}

/* ---- The pass ---- */

static opd_status cross_edges(const struct execution *execution, size_t first, size_t end,
                              opd_error *error)
{
    struct step *const *steps = execution->program->plan->steps;
    opd_status status = OPD_OK;

    for (size_t i = first; !status && i < end; i++) {
        int64_t start = execution->timed ? clock_ns() : 0;

        status = (steps[i]->action == ACTION_GATHER ? bring_in : bring_out)(execution, i, error);
        if (!status && execution->timed) {
            status = offload_settle(&execution->engine->offload, error);
            steps[i]->time_ns += clock_ns() - start;
        }
    }
    return status;
}

opd_status execution_start(struct execution *execution, opd_error *error)
{
    struct offload *offload = &execution->engine->offload;
    struct program *program = execution->program;
    const struct plan *plan = program->plan;

    if (!offload->device) {
        return execution->aside ? steps_run_aside(program, error)
                                : steps_run(program, offload, false, error);
    }
    execution->unfinished = true;
    if (!execution->timed) {
        steps_record(program, offload);
    }
    opd_status status = cross_edges(execution, 0, plan->gather_count, error);
    status = status ? status : steps_run(program, offload, execution->timed, error);
    status =
        status ? status : cross_edges(execution, scatter_index(plan, 0), plan->step_count, error);
    return status ? status
                  : DRIVE(offload->device, event_mark, execution->lease.lane->done, offload->work,
                          error);
}

opd_status execution_finish(struct execution *execution, opd_error *error)
{
    const struct device *device = execution->engine->offload.device;
    opd_status status =
        device ? DRIVE(device, event_finish, execution->lease.lane->done, error) : OPD_OK;

    execution->unfinished = device && status;
    return status;
}

bool execution_can_overlap(const struct execution *execution)
{
    const struct plan *plan = execution->program->plan;
    bool can = plan->uses_device && !execution->timed;

    for (size_t i = 0; can && i < plan->step_count; i++) {
        const struct step *step = plan->steps[i];
        bool edge = step->action == ACTION_GATHER || step->action == ACTION_SCATTER;

        can = edge ? step->on_device : !step_is_data_dependent(step);
    }
    return can;
}

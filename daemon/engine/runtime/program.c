#include "daemon/engine/program.h"

#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/engine/move.h"
#include "daemon/engine/offload.h"
#include "daemon/engine/packing.h"
#include "daemon/engine/resident.h"

static opd_tensor operand_tensor(const struct operand *operand)
{
    opd_tensor tensor = slot_tensor(operand->slot);

    need_regular_strides(operand->need, &operand->slot->value->base, tensor.strides);
    return tensor;
}

/* In bytes, from the start of the slot whose memory it is. */
static int64_t offset_in_root(const struct slot *slot)
{
    int64_t element = slot_bytes(slot) ? (int64_t)opd_dtype_size(slot->dtype) : 0;
    int64_t offset = 0;

    for (; slot->base; slot = slot->base) {
        offset += slot->offset * element;
    }
    return offset;
}

static char *slot_address(const struct program *program, struct slot *slot)
{
    const struct slot *root = slot_root(slot);
    char *arena = root->site & SITE_DEVICE ? program->device_arena : program->host_arena;

    return (root->source ? arena + root->position
                         : (char *)resident_data(program->residents[root->id])) +
           offset_in_root(slot);
}

opd_tensor program_operand(const struct program *program, const struct operand *operand)
{
    opd_tensor tensor = operand_tensor(operand);

    tensor.data = slot_address(program, operand->slot);
    return tensor;
}

static opd_status house_constant(struct program *program, const struct slot *slot, opd_error *error)
{
    if (!slot->value->constant || slot->source || program->residents[slot->id]) {
        return OPD_OK;
    }
    return resident_acquire(&program->weights->residents, &program->plan->problem, slot,
                            &program->residents[slot->id], &program->private_bytes, error);
}

static bool is_packed(const struct step *step, const struct task *task, size_t input)
{
    return step->action == ACTION_KERNEL && call_packs(&task->call, input);
}

static opd_status describe_operands(struct program *program, const struct step *step,
                                    struct task *task, opd_error *error)
{
    size_t count = step->input_count + step->output_count;
    opd_tensor **pointers = pool_allocate(&program->pool, count, sizeof *pointers);

    task->tensors = pool_allocate(&program->pool, count, sizeof *task->tensors);
    if (!pointers || !task->tensors) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < step->input_count; i++) {
        const struct slot *slot = step->inputs[i].slot;

        if (slot) {
            pointers[i] = &task->tensors[i];
            task->tensors[i] = is_packed(step, task, i) ? value_tensor(slot->value, NULL)
                                                        : operand_tensor(&step->inputs[i]);
            task->repacks |= is_packed(step, task, i) && !slot->value->constant;
        }
    }
    for (size_t i = 0; i < step->input_count; i++) {
        const struct slot *slot = step->inputs[i].slot;
        opd_status status = slot && (task->repacks || !is_packed(step, task, i))
                                ? house_constant(program, slot, error)
                                : OPD_OK;

        if (status) {
            return status;
        }
    }
    for (size_t i = step->input_count; i < count; i++) {
        pointers[i] = &task->tensors[i];
        task->tensors[i] = operand_tensor(&step->outputs[i - step->input_count]);
    }
    task->call.inputs = (const opd_tensor *const *)pointers;
    task->call.input_count = step->input_count;
    task->call.outputs = pointers + step->input_count;
    task->call.output_count = step->output_count;
    return OPD_OK;
}

/* What a device's kernel is told beyond that. A step's outputs follow its inputs. */
static opd_status describe_for_device(struct program *program, const struct step *step,
                                      struct task *task, opd_error *error)
{
    size_t count = step->input_count + step->output_count;
    uint32_t *alignments = pool_allocate(&program->pool, count, sizeof *alignments);

    if (!alignments) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        const struct slot *slot = step->inputs[i].slot;

        if (slot) {
            bool on_device = slot->site & SITE_DEVICE;
            uint64_t bits =
                (uint64_t)offset_in_root(slot) | (on_device ? OPD_DEVICE_ALIGNMENT : OPD_ALIGNMENT);

            alignments[i] = (uint32_t)(bits & -bits);
            task->uses_host |= !on_device && !slot->value->constant;
        }
    }
    task->call.input_alignments = alignments;
    task->call.output_alignments = alignments + step->input_count;
    return OPD_OK;
}

static opd_status bind_kernel(struct program *program, const struct step *step, struct task *task,
                              opd_error *error)
{
    const struct footprint *arenas = &program->plan->bytes;
    opd_call *call = &task->call;

    if (step->on_device && describe_for_device(program, step, task, error)) {
        return error->status;
    }
    if (task->repacks) {
        return OPD_OK;
    }
    if (call->kernel->prepare &&
        packing_acquire(&program->weights->packings, call, task->tensors, &task->packing, error)) {
        return error->status;
    }
    size_t before = memory_balance();
    if (call_stage(call->kernel->bind, call, error)) {
        return error->status;
    }
    task->bound = true;
    program->private_bytes +=
        (ptrdiff_t)(memory_balance() - before) > 0 ? memory_balance() - before : 0;

    size_t *bytes = step->on_device ? &program->bytes.device : &program->bytes.host;
    *bytes = size_max(
        *bytes, size_add(step->on_device ? arenas->device : arenas->host, call->workspace_bytes));
    return OPD_OK;
}

static opd_status bind_moves(struct program *program, const struct step *step, struct task *task,
                             opd_error *error)
{
    const opd_tensor *whole = task->call.outputs[0];
    bool places = step->action == ACTION_PLACE;
    bool copies = !step->on_device && (places || task->tensors[0].dtype == whole->dtype);

    task->offsets = pool_allocate(&program->pool, step->input_count, sizeof *task->offsets);
    task->moves =
        copies ? pool_allocate(&program->pool, step->input_count, sizeof *task->moves) : NULL;
    if (!task->offsets || (copies && !task->moves)) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < step->input_count; i++) {
        opd_tensor part = task->tensors[i];

        if (places ? step_has_in_place(step, i) : slot_bytes(step->inputs->slot) == 0) {
            task->offsets[i] = -1;
            continue;
        }
        if (places) {
            task->offsets[i] =
                place_offset(step->node, i, whole->strides) * (int64_t)opd_dtype_size(whole->dtype);
        }
        memcpy(part.strides, whole->strides, sizeof part.strides);
        if (copies) {
            move_init(&task->moves[i], program->plan->problem.host, &part, &task->tensors[i]);
        }
    }
    return OPD_OK;
}

static opd_status bind_step(struct program *program, const struct step *step, struct task *task,
                            opd_error *error)
{
    const struct problem *problem = &program->plan->problem;

    if (step->action == ACTION_KERNEL) {
        task->call = candidate_call(problem->host, &problem->policy, &step->candidate);
    }
    opd_status status = describe_operands(program, step, task, error);
    if (!status && step->action == ACTION_KERNEL) {
        status = bind_kernel(program, step, task, error);
    } else if (!status && (step->action == ACTION_PLACE || step->action == ACTION_MOVE)) {
        status = bind_moves(program, step, task, error);
    }
    return status;
}

opd_status program_init(struct program *program, struct plan *plan, struct weights *weights,
                        opd_error *error)
{
    *program = (struct program){.plan = plan, .weights = weights, .bytes = plan->bytes};
    program->tasks = pool_allocate(&program->pool, plan->step_count, sizeof *program->tasks);
    program->residents =
        pool_allocate(&program->pool, plan->slot_count, sizeof *program->residents);
    opd_status status = program->tasks && program->residents ? OPD_OK : FAIL_NO_MEMORY(error);

    for (size_t i = 0; !status && i < plan->step_count; i++) {
        status = bind_step(program, plan->steps[i], &program->tasks[i], error);
    }
    program->private_bytes += program->pool.bytes;
    return status;
}

static void drop_recordings(struct program *program)
{
    for (size_t i = 0; program->recorded && i < program->plan->step_count; i++) {
        if (program->tasks[i].recording) {
            DRIVE(program->plan->problem.policy.device, recording_free,
                  program->tasks[i].recording);
            program->tasks[i].recording = NULL;
        }
    }
    program->recorded = false;
}

void program_fini(struct program *program)
{
    drop_recordings(program);
    for (size_t i = 0; program->tasks && i < program->plan->step_count; i++) {
        if (program->tasks[i].bound) {
            call_unbind(&program->tasks[i].call);
        }
        packing_release(&program->weights->packings, program->tasks[i].packing);
    }
    for (size_t i = 0; program->residents && i < program->plan->slot_count; i++) {
        resident_release(&program->weights->residents, program->residents[i]);
    }
    pool_fini(&program->pool);
    *program = (struct program){0};
}

static void set_addresses(struct program *program, const struct step *step, struct task *task)
{
    const struct footprint *arenas = &program->plan->bytes;

    for (size_t i = 0; i < step->input_count; i++) {
        if (step->inputs[i].slot && !is_packed(step, task, i)) {
            task->tensors[i].data = slot_address(program, step->inputs[i].slot);
        }
    }
    for (size_t i = 0; i < step->output_count; i++) {
        task->call.outputs[i]->data = slot_address(program, step->outputs[i].slot);
    }
    task->call.workspace = step->on_device ? program->device_arena + arenas->device
                                           : program->host_arena + arenas->host;
}

void program_enter(struct program *program, char *host_arena, char *device_arena,
                   uint64_t device_serial)
{
    bool moved = program->host_arena != host_arena || program->device_arena != device_arena;

    if (program->device_serial != device_serial) {
        drop_recordings(program);
    }
    program->device_serial = device_serial;
    program->host_arena = host_arena;
    program->device_arena = device_arena;
    for (size_t i = 0; moved && i < program->plan->step_count; i++) {
        set_addresses(program, program->plan->steps[i], &program->tasks[i]);
    }
}

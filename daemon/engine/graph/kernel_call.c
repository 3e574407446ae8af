#include "daemon/engine/graph/kernel_call.h"

#include <math.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/registry/thread_pool.h"

opd_region region_of_node(const opd_node *const *node)
{
    return (opd_region){
        .size = sizeof(opd_region),
        .nodes = node,
        .node_count = 1,
        .inputs = (*node)->inputs,
        .input_count = (*node)->input_count,
    };
}

opd_call call_new(const opd_host *host, const struct kernel *kernel, const opd_signature *signature,
                  const opd_region *region)
{
    return (opd_call){
        .host = host,
        .kernel = &kernel->table,
        .signature = signature,
        .region = region,
        .node = region->nodes[region->heaviest],
        .precision = OPD_FLOAT32,
    };
}

bool kernel_is_quantized(const opd_kernel *kernel)
{
    uint32_t flags = 0;

    for (size_t i = 0; i < kernel->signature_count; i++) {
        const opd_signature *signature = &kernel->signatures[i];

        for (size_t j = 0; j < signature->input_count; j++) {
            flags |= signature->inputs[j].flags;
        }
        flags |= signature->outputs->flags;
    }
    return flags & OPD_OPERAND_QUANTIZED;
}

static bool packs_variable(const opd_call *call)
{
    for (size_t i = 0; i < call->region->input_count; i++) {
        if (call_packs(call, i) && !(call->region->inputs[i]->flags & OPD_VALUE_CONSTANT)) {
            return true;
        }
    }
    return false;
}

static opd_status check_operand(const opd_call *call, const opd_operand *operand,
                                const opd_value *value, opd_error *error)
{
    if (operand_takes_integers(operand, value) && packs_variable(call)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it packs an input that is no constant");
    }
    if (!(operand->dtypes &
          OPD_BIT(operand_takes_integers(operand, value) ? OPD_INT8 : value->dtype))) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it takes no %s for \"%.200s\"",
                        opd_dtype_name(value->dtype), value->name);
    }
    if (operand->held && value->dtype == OPD_FLOAT32 && !(operand->flags & OPD_OPERAND_PACKED) &&
        !(operand->held & (OPD_BIT(OPD_FLOAT32) | OPD_BIT(call->precision)))) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it is not for the precision %s",
                        opd_dtype_name(call->precision));
    }
    if (operand->ranks && !(operand->ranks & OPD_BIT(value->rank))) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it takes no rank %d for \"%.200s\"", value->rank,
                        value->name);
    }
    return OPD_OK;
}

opd_status call_supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_region *region = call->region;
    const opd_node *last = &region_last(region)->base;

    if (region->input_count > 0 && call->signature->input_count == 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it takes no inputs");
    }
    for (size_t i = 0; i < region->input_count; i++) {
        if (region->inputs[i] &&
            check_operand(call, signature_input(call->signature, i), region->inputs[i], error)) {
            return OPD_UNSUPPORTED;
        }
    }
    for (size_t i = 0; i < last->output_count; i++) {
        if (check_operand(call, signature_output(call->signature, i), last->outputs[i], error)) {
            return OPD_UNSUPPORTED;
        }
    }
    *estimate = (opd_estimate){0};
    opd_error_set(error, OPD_UNSUPPORTED, "it gives no reason");
    if (call->kernel->supports(call, estimate, error)) {
        return OPD_UNSUPPORTED;
    }
    if (!isfinite(estimate->cost) || estimate->cost < 0 || !isfinite(estimate->flops)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "its cost estimate is not a number of nanoseconds");
    }
    return OPD_OK;
}

static opd_status finish(opd_status status, const opd_call *call, opd_error *error)
{
    if (!status) {
        return OPD_OK;
    }
    /* A kernel cannot know why the host gave it no memory. */
    if (status == OPD_OVERLOADED && memory_was_refused(error)) {
        status = OPD_TOO_LARGE;
    }
    if (!error->message[0]) {
        opd_error_set(error, status, "kernel %s failed", call->kernel->name);
    }
    error->status = status;
    (void)node_prefix_error(node_of(call->node), error);
    return status;
}

static void start(const opd_call *call, opd_error *error)
{
    if ((call->kernel->flags & OPD_KERNEL_PTHREADPOOL) && call->host->pthreadpool) {
        thread_pool_note_awake();
    }
    error->message[0] = '\0';
}

opd_status call_stage(opd_status (*stage)(opd_call *, opd_error *), opd_call *call,
                      opd_error *error)
{
    start(call, error);
    return stage ? finish(stage(call, error), call, error) : OPD_OK;
}

opd_status call_run(const opd_call *call, opd_error *error)
{
    start(call, error);
    return finish(call->kernel->run(call, error), call, error);
}

void call_unbind(opd_call *call)
{
    if (call->kernel->bind && call->kernel->unbind) {
        call->kernel->unbind(call->host, call->binding);
    }
    call->binding = NULL;
    call->workspace_bytes = 0;
}

opd_status call_check_bounds(const opd_call *call, opd_error *error)
{
    for (size_t i = 0; i < call->output_count; i++) {
        const opd_value *bound = call->node->outputs[i];

        for (int axis = 0; axis < bound->rank; axis++) {
            if ((uint64_t)call->outputs[i]->shape[axis] > (uint64_t)bound->shape[axis]) {
                opd_error_set(error, OPD_INTERNAL, "its kernel passed the output's upper bound");
                return node_prefix_error(node_of(call->node), error);
            }
        }
    }
    return OPD_OK;
}

/* The work is done on return, since all that it uses is about to be freed. */
static opd_status run_on_device(opd_call *call, opd_error *error)
{
    const opd_host *host = call->host;
    opd_error later;
    opd_status status = host->driver->allocate(host, OPD_MEMORY_DEVICE,
                                               size_add(call->workspace_bytes, OPD_PADDING),
                                               &call->workspace, error);

    if (status) {
        return status;
    }
    status = call_run(call, error);
    opd_status finished = host->driver->stream_finish(host, call->stream, status ? &later : error);
    host->driver->free(host, OPD_MEMORY_DEVICE, call->workspace);
    return status ? status : finished;
}

static opd_status bind_and_run(opd_call *call, opd_error *error)
{
    opd_status status = call_stage(call->kernel->bind, call, error);

    if (status) {
        return status;
    }
    if (call->stream) {
        status = run_on_device(call, error);
    } else {
        call->workspace = memory_allocate(call->workspace_bytes);
        status = call->workspace ? call_run(call, error) : FAIL_NO_MEMORY(error);
        memory_free(call->workspace);
    }
    call->workspace = NULL;
    call_unbind(call);
    return status;
}

opd_status call_once(opd_call *call, opd_error *error)
{
    opd_status status = call_stage(call->kernel->prepare, call, error);

    if (status) {
        return status;
    }
    status = bind_and_run(call, error);
    if (call->kernel->prepare && call->kernel->release) {
        call->kernel->release(call->host, call->packing);
    }
    call->packing = NULL;
    return status;
}

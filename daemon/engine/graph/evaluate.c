#include "daemon/engine/graph/evaluate.h"

#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/engine/graph/kernel_call.h"
#include "daemon/engine/graph/layout.h"
#include "daemon/engine/graph/move.h"
#include "proto/util/text.h"

static bool evaluate_view(const opd_host *host, const struct node *node, void *input,
                          void *const *outputs)
{
    opd_tensor source = value_tensor(node_in(node, 0), input);

    for (size_t i = 0; i < node->base.output_count; i++) {
        opd_tensor to = value_tensor(node_out(node, i), outputs[i]);
        opd_tensor from = to;
        int64_t offset = 0;

        if (!node->declaration->table.view(&node->base, i, source.strides, from.strides, &offset)) {
            return false;
        }
        if (value_bytes(node_out(node, i)) > 0) {
            from.data = (char *)input + offset * (int64_t)opd_dtype_size(from.dtype);
            move_tensor(host, &to, &from);
        }
    }
    return true;
}

static void evaluate_place(const opd_host *host, const struct node *node, void *const *inputs,
                           void *output)
{
    opd_tensor whole = value_tensor(node_out(node, 0), output);

    for (size_t i = 0; i < node->base.input_count; i++) {
        opd_tensor from = value_tensor(node_in(node, i), inputs[i]);
        opd_tensor to = from;

        if (value_bytes(node_in(node, i)) > 0) {
            memcpy(to.strides, whole.strides, sizeof to.strides);
            to.data = (char *)output +
                      place_offset(node, i, whole.strides) * (int64_t)opd_dtype_size(to.dtype);
            move_tensor(host, &to, &from);
        }
    }
}

/* Gives each operand the regular strides of its layout, or fails if its bytes are in another. */
static bool describe(const opd_operand *operand, const opd_value *value, opd_tensor *tensor)
{
    struct need need = need_of(operand, value->rank, order_contiguous(OPD_MAX_RANK), OPD_MAX_RANK);

    *tensor = value_tensor(value_of(value), tensor->data);
    if (operand->flags & OPD_OPERAND_PACKED) {
        return true;
    }
    if (!need_met(need, value, tensor->strides)) {
        return false;
    }
    need_regular_strides(need, value, tensor->strides);
    return true;
}

static bool describe_all(opd_call *call, opd_tensor **operands)
{
    const opd_node *node = call->node;
    bool fits = true;

    call->inputs = (const opd_tensor *const *)operands;
    call->input_count = node->input_count;
    call->outputs = operands + node->input_count;
    call->output_count = node->output_count;
    for (size_t i = 0; i < node->input_count; i++) {
        fits &= !operands[i] ||
                describe(signature_input(call->signature, i), node->inputs[i], operands[i]);
    }
    for (size_t i = 0; i < node->output_count; i++) {
        fits &= describe(signature_output(call->signature, i), node->outputs[i], call->outputs[i]);
    }
    return fits;
}

static opd_status choose(opd_call *call, const opd_host *host, const opd_region *region,
                         opd_tensor **operands, opd_error *error)
{
    const struct node *node = node_of(region->nodes[0]);

    opd_error_set(error, OPD_UNSUPPORTED, "none takes contiguous tensors");
    for (int own = 1; own >= 0; own--) {
        for (const struct kernel *kernel = node->declaration->family->kernels; kernel;
             kernel = kernel->next) {
            if (!kernel->usable || kernel->on_device || kernel->table.claim ||
                (kernel->plugin == node->declaration->plugin) != own) {
                continue;
            }
            for (size_t i = 0; i < kernel->table.signature_count; i++) {
                opd_estimate estimate;

                *call = call_new(host, kernel, &kernel->table.signatures[i], region);
                if (!call_supports(call, &estimate, own ? error : NULL) &&
                    describe_all(call, operands)) {
                    call->variant = estimate.variant;
                    return OPD_OK;
                }
            }
        }
    }
    error->status = OPD_UNSUPPORTED;
    (void)error_prefix(error, "no kernel takes it: ");
    (void)node_prefix_error(node, error);
    return OPD_UNSUPPORTED;
}

/* A data-dependent output lies in the corner of its upper bound. */
static opd_status compact(const opd_host *host, struct value *value, const opd_tensor *result,
                          opd_error *error)
{
    if (value_set_shape(value, result->dtype, result->rank, result->shape, error)) {
        return error->status;
    }
    opd_tensor dense = value_tensor(value, memory_allocate(value_bytes(value)));
    if (!dense.data) {
        return FAIL_NO_MEMORY(error);
    }
    move_tensor(host, &dense, result);
    memcpy(result->data, dense.data, value_bytes(value));
    memory_free(dense.data);
    return OPD_OK;
}

static opd_status evaluate_kernel(const opd_host *host, struct node *node, opd_tensor **operands,
                                  opd_error *error)
{
    const opd_node *base = &node->base;
    opd_region region = region_of_node(&base);
    opd_call call;
    opd_status status = choose(&call, host, &region, operands, error);

    status = status ? status : call_once(&call, error);
    if (node->declaration->table.flags & OPD_OPERATOR_DATA_DEPENDENT) {
        for (size_t i = 0; !status && i < base->output_count; i++) {
            status = compact(host, node_out(node, i), call.outputs[i], error);
        }
    }
    return status;
}

opd_status evaluate(const opd_host *host, struct node *node, void *const *inputs,
                    void *const *outputs, opd_error *error)
{
    const opd_operator *table = &node->declaration->table;

    if (node_is_empty(node) || (table->view && evaluate_view(host, node, inputs[0], outputs))) {
        return OPD_OK;
    }
    if (table->place) {
        evaluate_place(host, node, inputs, outputs[0]);
        return OPD_OK;
    }
    struct pool scratch = {0};
    size_t count = node->base.input_count + node->base.output_count;
    opd_tensor *tensors = pool_allocate(&scratch, count, sizeof *tensors);
    opd_tensor **operands = pool_allocate(&scratch, count, sizeof *operands); /* the outputs last */

    for (size_t i = 0; tensors && operands && i < count; i++) {
        bool is_input = i < node->base.input_count;

        tensors[i].data = is_input ? inputs[i] : outputs[i - node->base.input_count];
        operands[i] = is_input && !node->inputs[i] ? NULL : &tensors[i];
    }
    opd_status status =
        tensors && operands ? evaluate_kernel(host, node, operands, error) : FAIL_NO_MEMORY(error);
    pool_fini(&scratch);
    return status;
}

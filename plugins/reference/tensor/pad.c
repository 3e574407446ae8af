/* Pad, in every mode. */
#include "plugins/common/pad.h"
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

struct padding {
    const opd_call *call;
    struct pad pad;
    const void *constant; /* one element */
};

static opd_status infer_pad(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    struct pad pad;

    TRY(pad_read(&pad, node, error));
    value_set(outputs[0], node->inputs[0]->dtype, pad.rank, pad.output);
    return OPD_OK;
}

static bool batch_pad(const opd_node *node, int64_t samples, const opd_batch *inputs,
                      opd_batch *outputs)
{
    struct pad pad;
    uint32_t axes = 0;

    (void)samples;
    if (pad_read(&pad, node, NULL) != OPD_OK) {
        return false;
    }
    for (int axis = 0; axis < pad.rank; axis++) {
        axes |= pad.begin[axis] || pad.end[axis] ? OPD_BIT(axis) : 0;
    }
    return batch_along(node, axes, inputs, outputs);
}

static opd_status supports_pad(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    (void)error;
    estimate_plain(call, 0, estimate);
    estimate->cost += COST_OF_FUNCTION * (double)value_count(call->node->outputs[0]);
    return OPD_OK;
}

static void pad_elements(void *context, int64_t begin, int64_t end, size_t thread)
{
    const struct padding *padding = context;
    const opd_tensor *input = padding->call->inputs[0];
    const opd_tensor *output = padding->call->outputs[0];
    int64_t index[OPD_MAX_RANK] = {0};
    int64_t source[OPD_MAX_RANK] = {0};

    (void)thread;
    index_from_position(output->rank, output->shape, begin, index);
    for (int64_t i = begin; i < end; i++) {
        bool inside = true;

        for (int axis = 0; inside && axis < output->rank; axis++) {
            source[axis] = pad_source(&padding->pad, axis, index[axis]);
            inside = source[axis] >= 0;
        }
        memcpy(tensor_at(output, tensor_offset(output, index)),
               inside ? tensor_at(input, tensor_offset(input, source)) : padding->constant,
               opd_dtype_size(output->dtype));
        (void)index_next(output->rank, output->shape, index);
    }
}

static opd_status run_pad(const opd_call *call, opd_error *error)
{
    const opd_tensor *constant = call_input(call, 2);
    struct padding padding = {.call = call};
    union element value = {0};

    TRY(pad_read(&padding.pad, call->node, error));
    element_set(call->outputs[0]->dtype, &value, 0, node_float(call->node, "value", 0));
    padding.constant = constant ? constant->data : &value;
    parallel_for(call->host, tensor_count(call->outputs[0]), padding.pad.rank, pad_elements,
                 &padding);
    return OPD_OK;
}

static const opd_operator operators[] = {
    {OPERATOR("Pad", 1, 1), ARITY(1, 1, 1, 1),
     ATTRIBUTES(STRING("mode"), REQUIRED(INTS, "paddings"), FLOAT("value")), .infer = infer_pad,
     .batch = batch_pad},
    {OPERATOR("Pad", 2, 10), ARITY(1, 1, 1, 1),
     ATTRIBUTES(STRING("mode"), REQUIRED(INTS, "pads"), FLOAT("value")), .infer = infer_pad,
     .batch = batch_pad},
    {OPERATOR("Pad", 11, 0), ARITY(2, 4, 1, 1), .value_inputs = OPD_BIT(1) | OPD_BIT(3),
     ATTRIBUTES(STRING("mode")), .infer = infer_pad, .batch = batch_pad},
};

static const opd_kernel kernels[] = {
    {KERNEL("Pad", strided_any), THREADED, .supports = supports_pad, .run = run_pad},
};

const opd_table pad_table = TABLE(operators, kernels);

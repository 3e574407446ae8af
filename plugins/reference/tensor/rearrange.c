/* CenterCropPad and ReverseSequence, which copy views of their input. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"
#include "plugins/reference/core/scalar.h"

/* ---- CenterCropPad ---- */

static opd_status infer_centre(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    int rank = node->inputs[0]->rank;
    int axes[OPD_MAX_RANK] = {0};
    struct int_list listed;
    opd_value sizes = {0};

    TRY(node_int_list(node, "axes", NO_INPUT, &listed, error));
    TRY(axes_normalize(&listed, rank, axes, NULL, error));
    TRY(read_shape(node, "shape", 1, &sizes, error));
    TRY(check_sizes("shape", &sizes, error));
    if (sizes.rank != (listed.count ? (int)listed.count : rank)) {
        return INVALID(error, "shape is %s; expected a size for each of %d axes", SHAPE_OF(&sizes),
                       listed.count ? (int)listed.count : rank);
    }
    value_set_like(outputs[0], node->inputs[0]);
    for (int i = 0; i < sizes.rank; i++) {
        outputs[0]->shape[listed.count ? axes[i] : i] = sizes.shape[i];
    }
    return OPD_OK;
}

static bool batch_centre(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    int axis = inputs[0].axis;

    (void)samples;
    outputs[0] = inputs[0];
    return inputs[0].kind == OPD_BATCH_AXIS &&
           node->outputs[0]->shape[axis] == node->inputs[0]->shape[axis];
}

static opd_status run_centre(const opd_call *call, opd_error *error)
{
    opd_tensor from = *call->inputs[0];
    opd_tensor to = *call->outputs[0];

    (void)error;
    tensor_fill(call->host, &to, 0);
    if (tensor_count(&from) == 0) {
        return OPD_OK;
    }
    for (int axis = 0; axis < to.rank; axis++) {
        opd_tensor *larger = from.shape[axis] > to.shape[axis] ? &from : &to;
        int64_t size = int_minimum(from.shape[axis], to.shape[axis]);

        larger->data = tensor_at(larger, (larger->shape[axis] - size) / 2 * larger->strides[axis]);
        larger->shape[axis] = size;
    }
    tensor_copy(call->host, &to, &from);
    return OPD_OK;
}

/* ---- ReverseSequence ---- */

static opd_status infer_reverse(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    int64_t batch = node_int(node, "batch_axis", 1);
    int64_t time = node_int(node, "time_axis", 0);

    if ((batch != 0 && batch != 1) || time != 1 - batch) {
        return INVALID(error,
                       "batch_axis is %" PRId64 " and time_axis %" PRId64
                       "; expected 0 and 1, in either order",
                       batch, time);
    }
    TRY(check_rank(node, 0, 2, OPD_MAX_RANK, error));
    TRY(check_dtype(node, 1, INDEX_DTYPES, error));
    value_set_like(outputs[0], node->inputs[0]);
    return check_shape(node, 1, 1, &node->inputs[0]->shape[batch], error);
}

static int reverse_axis(const opd_node *node, size_t input, int axis)
{
    int batch = (int)node_int(node, "batch_axis", 1);

    return input == 1 ? batch : axis == 1 - batch ? -1 : axis;
}

static bool batch_reverse(const opd_node *node, int64_t samples, const opd_batch *inputs,
                          opd_batch *outputs)
{
    (void)samples;
    return batch_mapped(node, reverse_axis, inputs, outputs);
}

static opd_status run_reverse(const opd_call *call, opd_error *error)
{
    const opd_tensor *input = call->inputs[0];
    const opd_tensor *lengths = call->inputs[1];
    int batch = (int)node_int(call->node, "batch_axis", 1);
    int time = 1 - batch;

    tensor_copy(call->host, call->outputs[0], input);
    for (int64_t sample = 0; sample < input->shape[batch]; sample++) {
        int64_t length = tensor_get_int(lengths, sample * lengths->strides[0]);
        opd_tensor from = *input;
        opd_tensor to = *call->outputs[0];

        if (length < 0 || length > input->shape[time]) {
            return INVALID(error, "sequence_lens holds %" PRId64 "; expected 0 to %" PRId64, length,
                           input->shape[time]);
        }
        from.data = tensor_at(&from, sample * from.strides[batch] +
                                         int_maximum(length - 1, 0) * from.strides[time]);
        to.data = tensor_at(&to, sample * to.strides[batch]);
        from.strides[time] = -from.strides[time];
        from.shape[batch] = to.shape[batch] = 1;
        from.shape[time] = to.shape[time] = length;
        tensor_copy(call->host, &to, &from);
    }
    return OPD_OK;
}

static const opd_operator operators[] = {
    {OPERATOR("CenterCropPad", 18, 0), ARITY(2, 2, 1, 1), ATTRIBUTES(INTS("axes")),
     .value_inputs = OPD_BIT(1), .infer = infer_centre, .batch = batch_centre},
    {OPERATOR("ReverseSequence", 10, 0), ARITY(2, 2, 1, 1),
     ATTRIBUTES(INT("batch_axis"), INT("time_axis")), .infer = infer_reverse,
     .batch = batch_reverse},
};

static const opd_kernel kernels[] = {
    {KERNEL("CenterCropPad", strided_any), THREADED, .supports = supports_any, .run = run_centre},
    {KERNEL("ReverseSequence", strided_any), THREADED, .supports = supports_any,
     .run = run_reverse},
};

const opd_table rearrange_table = TABLE(operators, kernels);

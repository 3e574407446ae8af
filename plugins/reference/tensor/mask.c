/* Operators that mark positions, or keep the marked ones. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"
#include "plugins/reference/core/scalar.h"

static opd_status infer_triangle(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    TRY(check_rank(node, 0, 2, OPD_MAX_RANK, error));
    TRY(check_dtype(node, 1, INDEX_DTYPES, error));
    TRY(check_scalar(node, 1, error));
    value_set_like(outputs[0], node->inputs[0]);
    return OPD_OK;
}

static bool batch_triangle(const opd_node *node, int64_t samples, const opd_batch *inputs,
                           opd_batch *outputs)
{
    (void)samples;
    return batch_along(node, 3U << (node->inputs[0]->rank - 2), inputs, outputs);
}

static opd_status run_triangle(const opd_call *call, opd_error *error)
{
    const opd_tensor *output = call->outputs[0];
    const opd_tensor *diagonal = call_input(call, 1);
    bool upper = node_int(call->node, "upper", 1) != 0;
    int down = output->rank - 2;
    int across = output->rank - 1;
    int64_t height = output->shape[down];
    int64_t width = output->shape[across];
    int64_t k = diagonal ? int_clamp(tensor_get_int(diagonal, 0), -height, width) : 0;
    opd_tensor cleared = *output; /* part of one row of every matrix */

    (void)error;
    tensor_copy(call->host, output, call->inputs[0]);
    cleared.shape[down] = 1;
    for (int64_t y = 0; y < height; y++) {
        int64_t begin = upper ? 0 : int_maximum(y + k + 1, 0);
        int64_t end = upper ? int_minimum(y + k, width) : width;

        if (begin < end) {
            cleared.data =
                tensor_at(output, y * output->strides[down] + begin * output->strides[across]);
            cleared.shape[across] = end - begin;
            tensor_fill(call->host, &cleared, 0);
        }
    }
    return OPD_OK;
}

static int one_hot_axis(const opd_node *node)
{
    int64_t axis = node_int(node, "axis", -1);

    return (int)(axis < 0 ? axis + node->inputs[0]->rank + 1 : axis);
}

static opd_status infer_one_hot(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *indices = node->inputs[0];
    const opd_value *values = node->inputs[2];
    int along = 0;

    TRY(check_dtype(node, 0, NUMERIC_DTYPES, error));
    TRY(check_dtype(node, 1, NUMERIC_DTYPES, error));
    TRY(check_scalar(node, 1, error));
    TRY(check_output_rank((size_t)indices->rank + 1, error));
    TRY(axis_normalize(node_int(node, "axis", -1), indices->rank + 1, &along, error));
    int64_t depth = element_get_int(node->inputs[1]->dtype, node->inputs[1]->data, 0);

    if (depth < 1) {
        return INVALID(error, "depth is %" PRId64 "; expected at least 1", depth);
    }
    if (values->rank != 1 || values->shape[0] != 2) {
        return INVALID(error, "values have shape %s; expected [2]", SHAPE_OF(values));
    }
    outputs[0]->dtype = values->dtype;
    outputs[0]->rank = indices->rank + 1;
    for (int axis = 0; axis <= indices->rank; axis++) {
        outputs[0]->shape[axis] = axis == along ? depth : indices->shape[axis - (axis > along)];
    }
    return OPD_OK;
}

static bool batch_one_hot(const opd_node *node, int64_t samples, const opd_batch *inputs,
                          opd_batch *outputs)
{
    (void)samples;
    if (!batch_along(node, 0, inputs, outputs)) {
        return false;
    }
    outputs[0].axis += inputs[0].axis >= one_hot_axis(node);
    return true;
}

static opd_status run_one_hot(const opd_call *call, opd_error *error)
{
    const opd_tensor *indices = call->inputs[0];
    const opd_tensor *values = call->inputs[2];
    const opd_tensor *output = call->outputs[0];
    int along = one_hot_axis(call->node);
    int64_t depth = output->shape[along];
    opd_tensor off = tensor_contiguous(values->data, values->dtype, 0, NULL);
    int64_t index[OPD_MAX_RANK] = {0};

    (void)error;
    tensor_copy(call->host, output, &off);
    do {
        int64_t hot = tensor_get_int(indices, tensor_offset(indices, index));

        hot += hot < 0 && call->node->opset >= 11 ? depth : 0;
        if (hot < 0 || hot >= depth) {
            continue;
        }
        int64_t offset = hot * output->strides[along];

        for (int axis = 0; axis < indices->rank; axis++) {
            offset += index[axis] * output->strides[axis + (axis >= along)];
        }
        memcpy(tensor_at(output, offset), tensor_at(values, values->strides[0]),
               opd_dtype_size(values->dtype));
    } while (index_next(indices->rank, indices->shape, index));
    return OPD_OK;
}

/* A scalar counts as a vector of one element. */
static opd_status infer_non_zero(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    int64_t shape[] = {int_maximum(node->inputs[0]->rank, 1), value_count(node->inputs[0])};

    (void)error;
    value_set(outputs[0], OPD_INT64, 2, shape);
    return OPD_OK;
}

static opd_status run_non_zero(const opd_call *call, opd_error *error)
{
    const opd_tensor *input = call->inputs[0];
    opd_tensor *output = call->outputs[0];
    struct row column = tensor_row(output, 0);
    int64_t index[OPD_MAX_RANK] = {0};
    int64_t found = 0;

    (void)error;
    do {
        if (tensor_get(input, tensor_offset(input, index)) != 0) {
            column.data = tensor_at(output, found++ * output->strides[1]);
            row_store_ints(&column, index);
        }
    } while (index_next(input->rank, input->shape, index));
    output->shape[1] = found;
    return OPD_OK;
}

/* Without an axis, Compress takes its input as one long vector. */
static opd_status infer_compress(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    opd_value *output = outputs[0];
    int64_t count = value_count(node->inputs[0]);
    int axis = 0;

    TRY(check_dtype(node, 1, OPD_BIT(OPD_BOOL), error));
    TRY(check_rank(node, 1, 1, 1, error));
    if (node_attribute(node, "axis")) {
        TRY(check_axis(node, 0, &axis, error));
        value_set_like(output, node->inputs[0]);
    } else {
        value_set(output, node->inputs[0]->dtype, 1, &count);
    }
    if (value_count(output) == 0 && output->shape[axis] > 0 && node->inputs[1]->shape[0] > 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "input 0 has shape %s; expected it to be empty only along axis %d",
                        SHAPE_OF(output), axis);
    }
    output->shape[axis] = int_minimum(output->shape[axis], node->inputs[1]->shape[0]);
    return OPD_OK;
}

static opd_status run_compress(const opd_call *call, opd_error *error)
{
    const opd_tensor *input = call->inputs[0];
    const opd_tensor *condition = call->inputs[1];
    opd_tensor *output = call->outputs[0];
    bool flat = !node_attribute(call->node, "axis");
    int axis = node_axis(call->node, 0);
    opd_tensor from = flat ? tensor_contiguous(NULL, input->dtype, 0, NULL) : *input;
    opd_tensor to = *output;
    int64_t index[OPD_MAX_RANK] = {0};
    int64_t found = 0;

    (void)error;
    from.shape[axis] = to.shape[axis] = 1;
    for (int64_t i = 0; i < output->shape[axis]; i++) {
        if (tensor_get_int(condition, i * condition->strides[0])) {
            index[axis] = i;
            if (flat) {
                index_from_position(input->rank, input->shape, i, index);
            }
            from.data = tensor_at(input, tensor_offset(input, index));
            to.data = tensor_at(output, found++ * output->strides[axis]);
            tensor_copy(call->host, &to, &from);
        }
    }
    output->shape[axis] = found;
    return OPD_OK;
}

static const opd_operator operators[] = {
    {OPERATOR("Trilu", 14, 0), ARITY(1, 2, 1, 1), ATTRIBUTES(INT("upper")), .infer = infer_triangle,
     .batch = batch_triangle},
    {OPERATOR("OneHot", 9, 0), ARITY(3, 3, 1, 1), ATTRIBUTES(INT("axis")),
     .value_inputs = OPD_BIT(1), .infer = infer_one_hot, .batch = batch_one_hot},
    {OPERATOR("NonZero", 9, 0), ARITY(1, 1, 1, 1), .flags = OPD_OPERATOR_DATA_DEPENDENT,
     .infer = infer_non_zero},
    {OPERATOR("Compress", 9, 0), ARITY(2, 2, 1, 1), ATTRIBUTES(INT("axis")),
     .flags = OPD_OPERATOR_DATA_DEPENDENT, .infer = infer_compress},
};

static const opd_kernel kernels[] = {
    {KERNEL("Trilu", strided_any), THREADED, .supports = supports_any, .run = run_triangle},
    {KERNEL("OneHot", strided_any), .supports = supports_any, .run = run_one_hot},
    {KERNEL("NonZero", strided_any), .supports = supports_any, .run = run_non_zero},
    {KERNEL("Compress", strided_any), .supports = supports_any, .run = run_compress},
};

const opd_table mask_table = TABLE(operators, kernels);

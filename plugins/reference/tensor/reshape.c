/* Views that keep every element, under another shape or in another order of axes. */
#include "plugins/reference/core/operator.h"

static opd_status infer_reshape(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *input = node->inputs[0];
    opd_value *output = outputs[0];
    opd_value target = {0};
    int free_axis = -1;
    int64_t known = 1;
    bool fits = true;

    TRY(read_shape(node, "shape", 1, &target, error));
    value_set(output, input->dtype, target.rank, target.shape);
    for (int axis = 0; axis < output->rank; axis++) {
        int64_t *size = &output->shape[axis];

        if (*size == 0 && !node_int(node, "allowzero", 0)) {
            *size = axis < input->rank ? input->shape[axis] : -2;
        }
        if (*size == -1 && free_axis < 0) {
            free_axis = axis;
        } else if (*size < 0 || __builtin_mul_overflow(known, *size, &known)) {
            fits = false;
        }
    }
    if (fits && free_axis >= 0 && known > 0 && value_count(input) % known == 0) {
        output->shape[free_axis] = value_count(input) / known;
        return OPD_OK;
    }
    if (!fits || free_axis >= 0 || known != value_count(input)) {
        return INVALID(error,
                       "cannot reshape %s to %s; expected sizes whose product is %" PRId64
                       ", with at most one -1",
                       SHAPE_OF(input), SHAPE_OF(&target), value_count(input));
    }
    return OPD_OK;
}

static opd_status infer_flatten(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *input = node->inputs[0];
    int64_t given = node_int(node, "axis", 1);

    if (given < -input->rank || given > input->rank) {
        return INVALID(error, "axis %" PRId64 " is out of range; expected %d to %d", given,
                       -input->rank, input->rank);
    }
    int axis = node_axis(node, 1);
    int64_t shape[] = {opd_shape_count(axis, input->shape),
                       opd_shape_count(input->rank - axis, input->shape + axis)};

    value_set(outputs[0], input->dtype, 2, shape);
    return OPD_OK;
}

static opd_status infer_squeeze(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *input = node->inputs[0];
    opd_value *output = outputs[0];
    struct int_list axes;
    uint32_t mask = 0;

    TRY(node_int_list(node, "axes", 1, &axes, error));
    TRY(axes_normalize(&axes, input->rank, NULL, &mask, error));
    value_set(output, input->dtype, 0, NULL);
    for (int axis = 0; axis < input->rank; axis++) {
        int64_t size = input->shape[axis];
        bool dropped = axes.present ? (mask & OPD_BIT(axis)) != 0 : size == 1;

        if (!dropped) {
            output->shape[output->rank++] = size;
        } else if (size != 1) {
            return INVALID(error, "cannot squeeze axis %d of %s; expected size 1", axis,
                           SHAPE_OF(input));
        }
    }
    return OPD_OK;
}

static opd_status infer_unsqueeze(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *input = node->inputs[0];
    opd_value *output = outputs[0];
    struct int_list axes;
    uint32_t mask = 0;

    TRY(node_int_list(node, "axes", 1, &axes, error));
    TRY(check_output_rank((size_t)input->rank + axes.count, error));
    output->dtype = input->dtype;
    output->rank = input->rank + (int)axes.count;
    TRY(axes_normalize(&axes, output->rank, NULL, &mask, error));
    for (int axis = 0, from = 0; axis < output->rank; axis++) {
        output->shape[axis] = mask & OPD_BIT(axis) ? 1 : input->shape[from++];
    }
    return OPD_OK;
}

/* Works from the last axis. `left` elements, `stride` apart, are still to be dealt out; when they
 * do not fill an output axis, the next input axis must continue them without a gap. */
static bool view_regroup(const opd_node *node, size_t index, const int64_t *input_strides,
                         int64_t *strides, int64_t *offset)
{
    const opd_value *input = node->inputs[0];
    const opd_value *output = node->outputs[index];
    bool empty = value_count(input) == 0;
    int from = input->rank;
    int64_t left = 1;
    int64_t stride = 1;

    *offset = 0;
    for (int axis = output->rank - 1; axis >= 0; axis--) {
        int64_t size = output->shape[axis] > 0 ? output->shape[axis] : 1;

        while (!empty && left % size != 0) {
            from--;
            if (left == 1) {
                stride = input_strides[from];
            } else if (input->shape[from] > 1 && input_strides[from] != stride * left) {
                return false;
            }
            left *= input->shape[from];
        }
        strides[axis] = stride;
        stride *= size;
        left /= size;
    }
    return true;
}

/* In row-major order the sample changes every `period` elements, before and after. */
static bool batch_regroup(const opd_node *node, int64_t samples, const opd_batch *inputs,
                          opd_batch *outputs)
{
    const opd_value *input = node->inputs[0];
    const opd_value *output = node->outputs[0];
    bool sized = node_is(node, "Reshape") && inputs[1].kind == OPD_BATCH_SIZED;

    if (inputs[0].kind != OPD_BATCH_AXIS || value_count(input) == 0 ||
        !(sized || batch_none_from(node, inputs, 1))) {
        return false;
    }
    int after = inputs[0].axis + 1;
    int64_t period = inputs[0].inner * opd_shape_count(input->rank - after, input->shape + after);

    for (int axis = output->rank - 1; axis >= 0; axis--) {
        if (output->shape[axis] % (period * samples) == 0) {
            outputs[0] = batch_at(axis, period);
            return true;
        }
        if (period % output->shape[axis] != 0) {
            break;
        }
        period /= output->shape[axis];
    }
    return false;
}

/* Without a list of axes, a single sample would lose its batch axis. */
static bool batch_squeeze(const opd_node *node, int64_t samples, const opd_batch *inputs,
                          opd_batch *outputs)
{
    bool listed = node_attribute(node, "axes") || node_input(node, 1);

    return batch_regroup(node, samples, inputs, outputs) &&
           (listed || node->inputs[0]->shape[inputs[0].axis] > samples);
}

static opd_status infer_transpose(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *input = node->inputs[0];
    int permutation[OPD_MAX_RANK];

    TRY(transpose_permutation(node, permutation, error));
    value_set_like(outputs[0], input);
    for (int axis = 0; axis < input->rank; axis++) {
        outputs[0]->shape[axis] = input->shape[permutation[axis]];
    }
    return OPD_OK;
}

static bool view_transpose(const opd_node *node, size_t index, const int64_t *input_strides,
                           int64_t *strides, int64_t *offset)
{
    int permutation[OPD_MAX_RANK];

    (void)transpose_permutation(node, permutation, NULL);
    for (int axis = 0; axis < node->outputs[index]->rank; axis++) {
        strides[axis] = input_strides[permutation[axis]];
    }
    *offset = 0;
    return true;
}

static bool batch_transpose(const opd_node *node, int64_t samples, const opd_batch *inputs,
                            opd_batch *outputs)
{
    int permutation[OPD_MAX_RANK];

    (void)samples;
    (void)transpose_permutation(node, permutation, NULL);
    for (int axis = 0; axis < node->inputs[0]->rank; axis++) {
        if (permutation[axis] == inputs[0].axis) {
            outputs[0] = batch_at(axis, inputs[0].inner);
        }
    }
    return inputs[0].kind == OPD_BATCH_AXIS;
}

#define RESHAPE                                                                                    \
    ARITY(2, 2, 1, 1), .value_inputs = OPD_BIT(1), .flags = OPD_OPERATOR_REGROUPS,                 \
                       .infer = infer_reshape, .batch = batch_regroup, .view = view_regroup
#define SQUEEZE .infer = infer_squeeze, .batch = batch_squeeze, .view = view_regroup
#define UNSQUEEZE .infer = infer_unsqueeze, .batch = batch_regroup, .view = view_regroup

static const opd_operator operators[] = {
    {OPERATOR("Reshape", 5, 13), RESHAPE},
    {OPERATOR("Reshape", 14, 0), ATTRIBUTES(INT("allowzero")), RESHAPE},
    {OPERATOR("Flatten", 1, 0), ARITY(1, 1, 1, 1), ATTRIBUTES(INT("axis")),
     .flags = OPD_OPERATOR_REGROUPS, .infer = infer_flatten, .batch = batch_regroup,
     .view = view_regroup},
    {OPERATOR("Squeeze", 1, 12), ARITY(1, 1, 1, 1), ATTRIBUTES(INTS("axes")), SQUEEZE},
    {OPERATOR("Squeeze", 13, 0), ARITY(1, 2, 1, 1), .value_inputs = OPD_BIT(1), SQUEEZE},
    {OPERATOR("Unsqueeze", 1, 12), ARITY(1, 1, 1, 1), ATTRIBUTES(REQUIRED(INTS, "axes")),
     UNSQUEEZE},
    {OPERATOR("Unsqueeze", 13, 0), ARITY(2, 2, 1, 1), .value_inputs = OPD_BIT(1), UNSQUEEZE},
    {OPERATOR("Transpose", 1, 0), ARITY(1, 1, 1, 1), ATTRIBUTES(INTS("perm")),
     .infer = infer_transpose, .batch = batch_transpose, .view = view_transpose},
};

const opd_table reshape_table = {.size = sizeof(opd_table), OPERATORS(operators)};

/* Taking tensors apart, which makes views, and putting them together. */
#include "plugins/reference/core/operator.h"
#include "plugins/reference/core/scalar.h"

/* What Slice takes of one axis. */
struct filter_span {
    int64_t first;
    int64_t step;
    int64_t count;
    bool open; /* it would take the whole axis at any size */
};

static struct filter_span span_of(int64_t size, int64_t start, int64_t end, int64_t step)
{
    bool open = start == 0 && step == 1 && end >= INT32_MAX;
    int64_t distance = 0;

    start += start < 0 ? size : 0;
    end += end < 0 ? size : 0;
    step = int_clamp(step, -size - 1, size + 1);
    if (step > 0) {
        start = int_clamp(start, 0, size);
        distance = int_clamp(end, 0, size) - start;
    } else {
        start = int_clamp(start, 0, size - 1);
        distance = start - int_clamp(end, -1, size - 1);
    }
    if (distance <= 0) {
        return (struct filter_span){0, 1, 0, open};
    }
    int64_t count = (distance - 1) / (step > 0 ? step : -step) + 1;

    return (struct filter_span){start, count > 1 ? step : 1, count, open};
}

static opd_status read_spans(const opd_node *node, struct filter_span *spans, opd_error *error)
{
    const opd_value *input = node->inputs[0];
    struct int_list starts;
    struct int_list ends;
    struct int_list axes;
    struct int_list steps;
    int listed[OPD_MAX_RANK] = {0};

    for (int axis = 0; axis < input->rank; axis++) {
        spans[axis] = (struct filter_span){0, 1, input->shape[axis], true};
        listed[axis] = axis;
    }
    TRY(node_int_list(node, "starts", 1, &starts, error));
    TRY(node_int_list(node, "ends", 2, &ends, error));
    TRY(node_int_list(node, "axes", 3, &axes, error));
    TRY(node_int_list(node, "steps", 4, &steps, error));
    if (starts.count > (size_t)input->rank || ends.count != starts.count ||
        (axes.present && axes.count != starts.count) ||
        (steps.present && steps.count != starts.count)) {
        return INVALID(error,
                       "starts, ends, axes and steps have %zu, %zu, %zu and %zu entries; expected "
                       "the same number, at most %d, in each that is given",
                       starts.count, ends.count, axes.count, steps.count, input->rank);
    }
    TRY(axes_normalize(&axes, input->rank, listed, NULL, error));
    for (size_t i = 0; i < starts.count; i++) {
        int64_t step = steps.present ? int_list_get(&steps, i) : 1;

        if (step == 0) {
            return INVALID(error, "the step on axis %d is 0; expected any other", listed[i]);
        }
        spans[listed[i]] = span_of(input->shape[listed[i]], int_list_get(&starts, i),
                                   int_list_get(&ends, i), step);
    }
    return OPD_OK;
}

static opd_status infer_slice(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    struct filter_span spans[OPD_MAX_RANK] = {0};

    TRY(read_spans(node, spans, error));
    value_set_like(outputs[0], node->inputs[0]);
    for (int axis = 0; axis < outputs[0]->rank; axis++) {
        outputs[0]->shape[axis] = spans[axis].count;
    }
    return OPD_OK;
}

static bool view_slice(const opd_node *node, size_t index, const int64_t *input_strides,
                       int64_t *strides, int64_t *offset)
{
    struct filter_span spans[OPD_MAX_RANK] = {0};
    bool empty = value_count(node->outputs[index]) == 0;

    (void)read_spans(node, spans, NULL);
    *offset = 0;
    for (int axis = 0; axis < node->inputs[0]->rank; axis++) {
        strides[axis] = input_strides[axis] * spans[axis].step;
        *offset += empty ? 0 : input_strides[axis] * spans[axis].first;
    }
    return true;
}

/* Ends that follow the batch size only state the output's size. Starts would move elements. */
static bool batch_slice(const opd_node *node, int64_t samples, const opd_batch *inputs,
                        opd_batch *outputs)
{
    struct filter_span spans[OPD_MAX_RANK] = {0};
    bool sized = node->input_count > 2 && inputs[2].kind == OPD_BATCH_SIZED;

    (void)samples;
    for (size_t i = 1; i < node->input_count; i++) {
        if (inputs[i].kind != OPD_BATCH_NONE && !(i == 2 && sized)) {
            return false;
        }
    }
    if (inputs[0].kind != OPD_BATCH_AXIS) {
        return false;
    }
    (void)read_spans(node, spans, NULL);
    const struct filter_span *span = &spans[inputs[0].axis];
    bool whole = span->step == 1 && span->count == node->inputs[0]->shape[inputs[0].axis];

    outputs[0] = inputs[0];
    return whole && (span->open || (sized && value_count(node->inputs[2]) == 1));
}

static opd_status infer_split(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    int64_t parts = (int64_t)node->output_count;
    struct int_list sizes;
    int axis = 0;

    TRY(check_axis(node, 0, &axis, error));
    TRY(node_int_list(node, "split", 1, &sizes, error));
    int64_t total = node->inputs[0]->shape[axis];
    int64_t asked = sizes.count ? (int64_t)sizes.count : node_int(node, "num_outputs", parts);
    int64_t left = total;

    if (sizes.count && node_attribute(node, "num_outputs")) {
        return INVALID(error, "split and num_outputs are both given; expected one of them");
    }
    if (asked != parts) {
        return INVALID(
            error, "%" PRId64 " parts are asked for; expected %" PRId64 ", the number of outputs",
            asked, parts);
    }
    if (!sizes.count && node->opset < 18 && total % parts != 0) {
        return INVALID(error, "size %" PRId64 " does not split into %" PRId64 " equal parts", total,
                       parts);
    }
    for (size_t i = 0; i < node->output_count && left >= 0; i++) {
        int64_t size =
            sizes.count ? int_list_get(&sizes, i) : int_minimum((total + parts - 1) / parts, left);

        value_set_like(outputs[i], node->inputs[0]);
        outputs[i]->shape[axis] = size;
        left = size < 0 ? -1 : left - size;
    }
    if (left != 0) {
        return INVALID(error,
                       "split does not fit axis %d; expected sizes that add up to %" PRId64
                       ", none negative",
                       axis, total);
    }
    return OPD_OK;
}

static int64_t size_before(const opd_value *const *parts, size_t index, int axis)
{
    int64_t size = 0;

    for (size_t i = 0; i < index; i++) {
        size += parts[i]->shape[axis];
    }
    return size;
}

static bool view_split(const opd_node *node, size_t index, const int64_t *input_strides,
                       int64_t *strides, int64_t *offset)
{
    int axis = node_axis(node, 0);
    bool empty = value_count(node->outputs[index]) == 0;

    memcpy(strides, input_strides, node->inputs[0]->rank * sizeof *strides);
    *offset = empty ? 0 : size_before(node->outputs, index, axis) * input_strides[axis];
    return true;
}

static bool batch_split(const opd_node *node, int64_t samples, const opd_batch *inputs,
                        opd_batch *outputs)
{
    (void)samples;
    return batch_along(node, OPD_BIT(node_axis(node, 0)), inputs, outputs);
}

static opd_status infer_concat(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    opd_value *output = outputs[0];
    int64_t total = 0;
    int axis = 0;

    TRY(check_same_dtype(node, 0, SIZE_MAX, OPD_ALL_DTYPES, error));
    TRY(check_axis(node, 0, &axis, error));
    value_set_like(output, node->inputs[0]);
    for (size_t i = 0; i < node->input_count; i++) {
        const opd_value *input = node->inputs[i];

        if (!input) {
            return INVALID(error, "input %zu is absent; expected a tensor", i);
        }
        output->shape[axis] = axis < input->rank ? input->shape[axis] : 0;
        if (!value_same_shape(input, output)) {
            return INVALID(error, "input %zu has shape %s; expected %s, but for axis %d", i,
                           SHAPE_OF(input), SHAPE_OF(node->inputs[0]), axis);
        }
        total = saturating_add(total, input->shape[axis]);
    }
    output->shape[axis] = total;
    return OPD_OK;
}

static void place_concat(const opd_node *node, size_t index, int64_t *origin)
{
    int axis = node_axis(node, 0);

    memset(origin, 0, node->inputs[0]->rank * sizeof *origin);
    origin[axis] = size_before(node->inputs, index, axis);
}

/* This holds along the batch axis too, since each input spans whole rounds of the samples. */
static bool batch_concat(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    (void)samples;
    outputs[0] = (opd_batch){0};
    for (size_t i = 0; i < node->input_count; i++) {
        if (inputs[i].kind != OPD_BATCH_AXIS || !batch_join(&outputs[0], inputs[i], 0)) {
            return false;
        }
    }
    return true;
}

#define SLICE .infer = infer_slice, .batch = batch_slice, .view = view_slice
#define SPLIT .infer = infer_split, .batch = batch_split, .view = view_split

static const opd_operator operators[] = {
    {OPERATOR("Slice", 1, 9), ARITY(1, 1, 1, 1),
     ATTRIBUTES(REQUIRED(INTS, "starts"), REQUIRED(INTS, "ends"), INTS("axes")), SLICE},
    {OPERATOR("Slice", 10, 0), ARITY(3, 5, 1, 1),
     .value_inputs = OPD_BIT(1) | OPD_BIT(2) | OPD_BIT(3) | OPD_BIT(4), SLICE},
    {OPERATOR("Split", 2, 12), ARITY(1, 1, 1, OPD_VARIADIC), ATTRIBUTES(INT("axis"), INTS("split")),
     SPLIT},
    {OPERATOR("Split", 13, 17), ARITY(1, 2, 1, OPD_VARIADIC), ATTRIBUTES(INT("axis")),
     .value_inputs = OPD_BIT(1), SPLIT},
    {OPERATOR("Split", 18, 0), ARITY(1, 2, 1, OPD_VARIADIC),
     ATTRIBUTES(INT("axis"), INT("num_outputs")), .value_inputs = OPD_BIT(1), SPLIT},
    {OPERATOR("Concat", 4, 0), ARITY(1, OPD_VARIADIC, 1, 1), ATTRIBUTES(REQUIRED(INT, "axis")),
     .infer = infer_concat, .batch = batch_concat, .place = place_concat},
};

const opd_table slice_table = {.size = sizeof(opd_table), OPERATORS(operators)};

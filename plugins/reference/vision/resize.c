/* Resize, and Upsample before it. */
#include "plugins/common/resize.h"
#include "plugins/reference/core/operator.h"
#include "plugins/reference/vision/interpolate.h"

#define SIZES 3 /* the input */

struct resizing {
    const opd_call *call;
    const struct filter_span *spans[OPD_MAX_RANK]; /* of each output position on each axis */
    double outside;
};

static opd_status infer_resize(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    struct resize_geometry resize;

    TRY(resize_read(&resize, node, error));
    TRY(check_dtype(node, 0, resize.mode == RESIZE_NEAREST ? OPD_ALL_DTYPES : NUMERIC_DTYPES,
                    error));
    value_set_like(outputs[0], node->inputs[0]);
    for (int axis = 0; axis < resize.rank; axis++) {
        outputs[0]->shape[axis] = resize.axes[axis].output;
    }
    return OPD_OK;
}

static bool batch_resize(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    struct resize_geometry resize;

    (void)samples;
    if (inputs[0].kind != OPD_BATCH_AXIS || resize_read(&resize, node, NULL) != OPD_OK ||
        !resize_keeps(&resize, inputs[0].axis)) {
        return false;
    }
    /* A size for the batch axis must follow the batch, and must not sway the other axes. */
    bool states_batch = resize.by_sizes && resize.axes[inputs[0].axis].listed;

    for (size_t i = 1; i < node->input_count; i++) {
        if (inputs[i].kind != (i == SIZES && states_batch ? OPD_BATCH_SIZED : OPD_BATCH_NONE)) {
            return false;
        }
    }
    outputs[0] = inputs[0];
    return !(states_batch && resize.keeps_aspect);
}

static double most_taps(const struct resize_geometry *resize)
{
    double taps = 1;

    for (int axis = 0; axis < resize->rank; axis++) {
        taps *= (double)resize_taps(resize, axis);
    }
    return taps;
}

static opd_status supports_resize(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    double count = (double)value_count(call->node->outputs[0]);
    struct resize_geometry resize;

    TRY(resize_read(&resize, call->node, error));
    estimate_plain(call, 2 * count * most_taps(&resize), estimate);
    estimate->cost += COST_OF_FUNCTION * count;
    return OPD_OK;
}

static opd_status bind_resize(opd_call *call, opd_error *error)
{
    const size_t span_doubles = (sizeof(struct filter_span) + sizeof(double) - 1) / sizeof(double);
    struct resize_geometry resize;
    double count = 0;

    TRY(resize_read(&resize, call->node, error));
    for (int axis = 0; axis < resize.rank; axis++) {
        count +=
            (double)resize.axes[axis].output * (double)(span_doubles + resize_taps(&resize, axis));
    }
    return reserve_doubles(call, count, error);
}

static void resize_elements(void *context, int64_t begin, int64_t end, size_t thread)
{
    const struct resizing *resizing = context;
    const opd_tensor *output = resizing->call->outputs[0];
    int64_t index[OPD_MAX_RANK] = {0};
    struct filter_span spans[OPD_MAX_RANK] = {0};

    (void)thread;
    index_from_position(output->rank, output->shape, begin, index);
    for (int64_t i = begin; i < end; i++) {
        bool inside = true;

        for (int axis = 0; axis < output->rank; axis++) {
            spans[axis] = resizing->spans[axis][index[axis]];
            inside &= spans[axis].count > 0;
        }
        if (inside) {
            interpolate(output, tensor_offset(output, index), resizing->call->inputs[0], spans);
        } else {
            tensor_set(output, tensor_offset(output, index), resizing->outside);
        }
        (void)index_next(output->rank, output->shape, index);
    }
}

static opd_status run_resize(const opd_call *call, opd_error *error)
{
    struct resizing resizing = {call, .outside = node_float(call->node, "extrapolation_value", 0)};
    struct filter_span *spans = call->workspace;
    struct resize_geometry resize;

    TRY(resize_read(&resize, call->node, error));
    for (int i = 0; resize.transform == RESIZE_CROP && i < resize.listed_count; i++) {
        const opd_tensor *roi = call->inputs[1];
        struct resize_axis *axis = &resize.axes[resize.listed[i]];

        axis->start = tensor_get(roi, i * roi->strides[0]);
        axis->end = tensor_get(roi, (resize.listed_count + i) * roi->strides[0]);
    }
    for (int axis = 0; axis < resize.rank; axis++) {
        double *weights = (double *)(spans + resize.axes[axis].output);

        for (int64_t i = 0; i < resize.axes[axis].output; i++) {
            spans[i].count = resize_sample(&resize, axis, i, &spans[i].first, weights);
            spans[i].weights = weights;
            weights += spans[i].count;
        }
        resizing.spans[axis] = spans;
        spans = (struct filter_span *)weights;
    }
    parallel_for(call->host, tensor_count(call->outputs[0]), 4 * most_taps(&resize),
                 resize_elements, &resizing);
    return OPD_OK;
}

#define RESIZE .infer = infer_resize, .batch = batch_resize

static const opd_operator operators[] = {
    {OPERATOR("Upsample", 1, 6), ARITY(1, 1, 1, 1),
     ATTRIBUTES(STRING("mode"), REQUIRED(FLOAT, "height_scale"), REQUIRED(FLOAT, "width_scale")),
     RESIZE},
    {OPERATOR("Upsample", 7, 8), ARITY(1, 1, 1, 1),
     ATTRIBUTES(STRING("mode"), REQUIRED(FLOATS, "scales")), RESIZE},
    {OPERATOR("Upsample", 9, 0), ARITY(2, 2, 1, 1), .value_inputs = OPD_BIT(1),
     ATTRIBUTES(STRING("mode")), RESIZE},
    {OPERATOR("Resize", 10, 10), ARITY(2, 2, 1, 1), .value_inputs = OPD_BIT(1),
     ATTRIBUTES(STRING("mode")), RESIZE},
    {OPERATOR("Resize", 11, 0), ARITY(1, 4, 1, 1), .value_inputs = OPD_BIT(2) | OPD_BIT(SIZES),
     ATTRIBUTES(STRING("mode"), STRING("coordinate_transformation_mode"), STRING("nearest_mode"),
                FLOAT("cubic_coeff_a"), INT("exclude_outside"), FLOAT("extrapolation_value"),
                INT("antialias"), INTS("axes"), STRING("keep_aspect_ratio_policy")),
     RESIZE},
};

static const opd_kernel kernels[] = {
    {KERNEL("Upsample", strided_any), THREADED, .supports = supports_resize, .bind = bind_resize,
     .run = run_resize},
    {KERNEL("Resize", strided_any), THREADED, .supports = supports_resize, .bind = bind_resize,
     .run = run_resize},
};

const opd_table resize_table = TABLE(operators, kernels);

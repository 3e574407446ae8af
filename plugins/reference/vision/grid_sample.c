/* GridSample and AffineGrid. A grid lists coordinates from the last axis to the first, and they run
 * from -1 to 1 across the image. */
#include "plugins/common/resize.h"
#include "plugins/reference/core/operator.h"
#include "plugins/reference/vision/interpolate.h"

#define MOST_TAPS 4
#define CUBIC_COEFFICIENT (-0.75)

enum border {
    ZEROS,
    BORDER,
    REFLECTION,
};

struct sampling {
    const opd_call *call;
    enum resize_mode mode;
    enum border border;
    bool align_corners;
};

static opd_status read_sampling(struct sampling *sampling, const opd_node *node, opd_error *error)
{
    /* Opset 20 renamed the modes, and exporters use both names on either side of it. */
    static const char *const names[] = {"linear", "nearest", "cubic", "bilinear", "bicubic", NULL};
    static const enum resize_mode modes[] = {RESIZE_LINEAR, RESIZE_NEAREST, RESIZE_CUBIC,
                                             RESIZE_LINEAR, RESIZE_CUBIC};
    static const char *const borders[] = {"zeros", "border", "reflection", NULL};
    int mode = 0;
    int border = 0;

    TRY(check_choice(node, "mode", names, &mode, error));
    TRY(check_choice(node, "padding_mode", borders, &border, error));
    sampling->mode = modes[mode];
    sampling->border = border;
    sampling->align_corners = node_int(node, "align_corners", 0);
    return OPD_OK;
}

static opd_status infer_sample(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *image = node->inputs[0];
    const opd_value *grid = node->inputs[1];
    int rank = image->rank;
    struct sampling sampling;

    TRY(read_sampling(&sampling, node, error));
    TRY(check_dtype(node, 1, OPD_FLOAT_DTYPES, error));
    TRY(check_rank(node, 0, 3, OPD_MAX_RANK, error));
    if (grid->rank != rank || grid->shape[0] != image->shape[0] ||
        grid->shape[rank - 1] != rank - 2) {
        return INVALID(error,
                       "the grid has shape %s; expected rank %d, %" PRId64
                       " on its first axis and %d on its last",
                       SHAPE_OF(grid), rank, image->shape[0], rank - 2);
    }
    value_set_like(outputs[0], image);
    memcpy(outputs[0]->shape + 2, grid->shape + 1, (size_t)(rank - 2) * sizeof grid->shape[0]);
    if (value_count(image) == 0 && image->shape[0] > 0 && image->shape[1] > 0) {
        return INVALID(error, "the input has shape %s; expected at least one pixel",
                       SHAPE_OF(image));
    }
    return OPD_OK;
}

static int first_axes(const opd_node *node, size_t input, int axis)
{
    (void)node;
    (void)input;
    return axis == 0 ? 0 : -1;
}

static bool batch_sample(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    (void)samples;
    return batch_mapped(node, first_axes, inputs, outputs);
}

static int taps_per_axis(const struct sampling *sampling)
{
    if (sampling->mode == RESIZE_NEAREST) {
        return 1;
    }
    return sampling->mode == RESIZE_LINEAR ? 2 : MOST_TAPS;
}

static opd_status supports_sample(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *output = call->node->outputs[0];
    double count = (double)value_count(output);
    struct sampling sampling;

    TRY(read_sampling(&sampling, call->node, error));
    estimate_plain(call, 2 * count * pow(taps_per_axis(&sampling), output->rank - 2), estimate);
    estimate->cost += COST_OF_FUNCTION * count;
    return OPD_OK;
}

/* Mirrors about the outer pixels' centres with align_corners, and otherwise about their edges. */
static double reflect(const struct sampling *sampling, double position, double size)
{
    if (sampling->border == REFLECTION && size > 1) {
        double margin = sampling->align_corners ? 0 : 0.5;
        double length = size - 1 + 2 * margin;
        double phase = fmod(fabs(position + margin), 2 * length);

        return (phase <= length ? phase : 2 * length - phase) - margin;
    }
    return position;
}

static struct filter_span sample_axis(const struct sampling *sampling, double coordinate,
                                      int64_t length, double *weights)
{
    double size = (double)length;
    double x = sampling->align_corners ? (coordinate + 1) / 2 * (size - 1)
                                       : ((coordinate + 1) * size - 1) / 2;
    int taps = taps_per_axis(sampling);

    x = reflect(sampling, x, size);
    if (isnan(x)) {
        weights[0] = NAN;
        return (struct filter_span){0, 1, weights};
    }
    x = fmin(fmax(x, -MOST_TAPS), size + MOST_TAPS); /* farther out, nothing changes */

    int before = taps / 2 - 1;
    double low = taps == 1 ? nearbyint(x) : floor(x) - before;
    double positions[MOST_TAPS] = {0};
    double tap_weights[MOST_TAPS] = {0};
    int count = 0;

    for (int i = 0; i < taps; i++) {
        double distance = low + i - x;
        double position = reflect(sampling, low + i, size);

        positions[count] = fmin(fmax(position, 0), size - 1);
        tap_weights[count] = taps == 1   ? 1
                             : taps == 2 ? 1 - fabs(distance)
                                         : cubic_weight(distance, CUBIC_COEFFICIENT);
        count += sampling->border != ZEROS || position == positions[count];
    }

    /* Taps that the border moves stay next to the others, so one span still holds them all. */
    struct filter_span span = {length - 1, 0, weights};

    memset(weights, 0, MOST_TAPS * sizeof *weights);
    for (int i = 0; i < count; i++) {
        span.first = (int64_t)fmin((double)span.first, positions[i]);
    }
    for (int i = 0; i < count; i++) {
        int64_t place = (int64_t)positions[i] - span.first;

        weights[place] += tap_weights[i];
        span.count = place < span.count ? span.count : place + 1;
    }
    return span;
}

static void sample_pixels(void *context, int64_t begin, int64_t end, size_t thread)
{
    static const double whole = 1;
    const struct sampling *sampling = context;
    const opd_tensor *image = sampling->call->inputs[0];
    const opd_tensor *grid = sampling->call->inputs[1];
    const opd_tensor *output = sampling->call->outputs[0];
    int last = image->rank - 1;

    (void)thread;
    for (int64_t pixel = begin; pixel < end; pixel++) {
        int64_t index[OPD_MAX_RANK] = {0};
        double weights[OPD_MAX_RANK][MOST_TAPS];
        struct filter_span spans[OPD_MAX_RANK];

        index_from_position(last, grid->shape, pixel, index);

        int64_t offset = index[0] * output->strides[0];

        for (int axis = 2; axis <= last; axis++) {
            index[last] = last - axis;
            spans[axis] = sample_axis(sampling, tensor_get(grid, tensor_offset(grid, index)),
                                      image->shape[axis], weights[axis]);
            offset += index[axis - 1] * output->strides[axis];
        }
        spans[0] = (struct filter_span){index[0], 1, &whole};
        for (int64_t channel = 0; channel < image->shape[1]; channel++) {
            spans[1] = (struct filter_span){channel, 1, &whole};
            interpolate(output, offset + channel * output->strides[1], image, spans);
        }
    }
}

static opd_status run_sample(const opd_call *call, opd_error *error)
{
    const opd_tensor *output = call->outputs[0];
    struct sampling sampling = {.call = call};

    TRY(read_sampling(&sampling, call->node, error));
    parallel_for(call->host, tensor_count(output) / output->shape[1], 16 * (double)output->shape[1],
                 sample_pixels, &sampling);
    return OPD_OK;
}

static opd_status infer_affine(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    opd_value *grid = outputs[0];
    struct int_list size = {0};

    TRY(check_dtype(node, 0, OPD_FLOAT_DTYPES, error));
    TRY(node_int_list(node, "size", 1, &size, error));
    if (size.count != 4 && size.count != 5) {
        return INVALID(error, "size has %zu values; expected N,C,H,W or N,C,D,H,W", size.count);
    }
    int axes = (int)size.count - 2;

    grid->dtype = node->inputs[0]->dtype;
    grid->rank = axes + 2;
    for (int axis = 0; axis <= axes; axis++) {
        grid->shape[axis] = int_list_get(&size, axis ? axis + 1 : 0);
        if (grid->shape[axis] < 0) {
            return INVALID(error, "size holds %" PRId64 "; expected no negative value",
                           grid->shape[axis]);
        }
    }
    grid->shape[axes + 1] = axes;
    return check_shape(node, 0, 3, (int64_t[]){grid->shape[0], axes, axes + 1}, error);
}

static bool batch_affine(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    (void)node;
    (void)samples;
    outputs[0] = inputs[0];
    return inputs[0].kind == OPD_BATCH_AXIS && inputs[0].axis == 0 &&
           inputs[1].kind == OPD_BATCH_SIZED;
}

static opd_status supports_affine(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *grid = call->node->outputs[0];

    (void)error;
    return estimate_plain(call, 4.0 * grid->rank * (double)value_count(grid), estimate);
}

static opd_status run_affine(const opd_call *call, opd_error *error)
{
    const opd_tensor *theta = call->inputs[0];
    const opd_tensor *grid = call->outputs[0];
    bool align_corners = node_int(call->node, "align_corners", 0);
    int axes = grid->rank - 2;
    int64_t index[OPD_MAX_RANK] = {0};

    (void)error;
    do {
        int64_t row = index[0] * theta->strides[0] + index[axes + 1] * theta->strides[1];
        double sum = tensor_get(theta, row + axes * theta->strides[2]);

        for (int axis = 1; axis <= axes; axis++) {
            double size = (double)grid->shape[axis];
            double step = 2 * (double)index[axis];
            double x = align_corners ? step / fmax(size - 1, 1) - 1 : (step + 1) / size - 1;

            sum += x * tensor_get(theta, row + (axes - axis) * theta->strides[2]);
        }
        tensor_set(grid, tensor_offset(grid, index), sum);
    } while (index_next(grid->rank, grid->shape, index));
    return OPD_OK;
}

static const opd_operator operators[] = {
    {OPERATOR("GridSample", 16, 0), ARITY(2, 2, 1, 1), SENSITIVE,
     ATTRIBUTES(STRING("mode"), STRING("padding_mode"), INT("align_corners")),
     .infer = infer_sample, .batch = batch_sample},
    {OPERATOR("AffineGrid", 20, 0), ARITY(2, 2, 1, 1), SENSITIVE, .value_inputs = OPD_BIT(1),
     ATTRIBUTES(INT("align_corners")), .infer = infer_affine, .batch = batch_affine},
};

static const opd_kernel kernels[] = {
    {KERNEL("GridSample", strided_any), THREADED, .supports = supports_sample, .run = run_sample},
    {KERNEL("AffineGrid", strided_numbers), .supports = supports_affine, .run = run_affine},
};

const opd_table grid_sample_table = TABLE(operators, kernels);

/* DeformConv: a convolution whose taps are moved by offsets and weighed by a mask. A tap between
 * pixels is interpolated linearly, with zeros around the image. */
#include "plugins/reference/core/scalar.h"
#include "plugins/reference/nn/window_taps.h"

enum {
    X,
    WEIGHTS,
    OFFSETS,
    BIAS,
    MASK,
};

struct deformable {
    const opd_call *call;
    struct window window;
    int64_t taps;
    int64_t offset_groups;
};

static opd_status infer_deformable(const opd_node *node, opd_value *const *outputs,
                                   opd_error *error)
{
    int64_t groups = node_int(node, "offset_group", 1);

    TRY(check_same_dtype(node, X, MASK, OPD_FLOAT_DTYPES, error));
    TRY(infer_windowed(node, outputs, error));

    int64_t channels = node->inputs[X]->shape[1];
    int rank = outputs[0]->rank;
    opd_value per_tap = *outputs[0];

    if (groups < 1 || groups > channels || channels % groups != 0) {
        return INVALID(error,
                       "offset_group is %" PRId64 "; expected a divisor of the input's %" PRId64
                       " channels",
                       groups, channels);
    }
    per_tap.shape[1] =
        saturating_multiply(groups, opd_shape_count(rank - 2, node->inputs[WEIGHTS]->shape + 2));
    TRY(check_shape(node, MASK, rank, per_tap.shape, error));
    per_tap.shape[1] = saturating_multiply(per_tap.shape[1], rank - 2);
    return check_shape(node, OFFSETS, rank, per_tap.shape, error);
}

static int deformable_axis(const opd_node *node, size_t input, int axis)
{
    (void)node;
    return axis == 0 && input != WEIGHTS && input != BIAS ? 0 : -1;
}

static bool batch_deformable(const opd_node *node, int64_t samples, const opd_batch *inputs,
                             opd_batch *outputs)
{
    (void)samples;
    return batch_mapped(node, deformable_axis, inputs, outputs);
}

/* `base` is the offset of the channel. */
static double sample_at(const opd_tensor *x, int64_t base, const double *position)
{
    int rank = x->rank - 2;
    bool inside = true;
    double sum = 0;

    for (int axis = 0; axis < rank; axis++) {
        if (isnan(position[axis])) {
            return NAN;
        }
        inside &= position[axis] > -1 && position[axis] < (double)x->shape[axis + 2];
    }
    for (unsigned corner = 0; inside && corner < OPD_BIT(rank); corner++) {
        int64_t offset = base;
        double weight = 1;
        bool exists = true;

        for (int axis = 0; axis < rank; axis++) {
            int64_t at = (int64_t)floor(position[axis]) + (corner >> axis & 1);

            exists &= at >= 0 && at < x->shape[axis + 2];
            weight *= 1 - fabs(position[axis] - (double)at);
            offset += at * x->strides[axis + 2];
        }
        sum += exists ? weight * tensor_get(x, offset) : 0;
    }
    return sum;
}

/* `pixel` is an index into the output, with channel 0. */
static double channel_of(const opd_tensor *tensor, const int64_t *pixel, int64_t channel)
{
    return tensor_get(tensor, tensor_offset(tensor, pixel) + channel * tensor->strides[1]);
}

static void sample_channels(const struct deformable *layer, const int64_t *pixel, int64_t tap,
                            const int64_t *tap_index, double *values)
{
    const struct window *window = &layer->window;
    const opd_tensor *x = layer->call->inputs[X];
    const opd_tensor *mask = call_input(layer->call, MASK);
    int64_t channels = window->input_channels / layer->offset_groups;

    for (int64_t group = 0; group < layer->offset_groups; group++) {
        int64_t index = group * layer->taps + tap;
        double factor = mask ? channel_of(mask, pixel, index) : 1;
        double position[WINDOW_MAX_RANK] = {0};

        for (int axis = 0; axis < window->rank; axis++) {
            int64_t regular = pixel[axis + 2] * window->stride[axis] +
                              tap_index[axis] * window->dilation[axis] - window->pad_begin[axis];

            position[axis] = (double)regular + channel_of(layer->call->inputs[OFFSETS], pixel,
                                                          index * window->rank + axis);
        }
        for (int64_t i = group * channels; i < (group + 1) * channels; i++) {
            values[i] =
                factor * sample_at(x, pixel[0] * x->strides[0] + i * x->strides[1], position);
        }
    }
}

static void convolve_pixel(void *context, const opd_tensor *parts, const int64_t *pixel,
                           size_t thread)
{
    const struct deformable *layer = context;
    const struct window *window = &layer->window;
    const opd_tensor *weights = layer->call->inputs[WEIGHTS];
    const opd_tensor *bias = call_input(layer->call, BIAS);
    int64_t outputs = window->output_channels;
    double *sums =
        (double *)layer->call->workspace + (int64_t)thread * (outputs + window->input_channels);
    struct row filter = tensor_row(weights, 1);
    struct row result = tensor_row(parts, 1);
    int64_t index[OPD_MAX_RANK] = {0};

    for (int64_t i = 0; i < outputs; i++) {
        sums[i] = bias ? tensor_get(bias, i * bias->strides[0]) : 0;
    }
    for (int64_t tap = 0; tap < layer->taps; tap++) {
        sample_channels(layer, pixel, tap, index + 2, sums + outputs);
        for (index[0] = 0; index[0] < outputs; index[0]++) {
            double *values = sums + outputs + index[0] / (outputs / window->groups) * filter.length;

            filter.data = tensor_at(weights, tensor_offset(weights, index));
            sums[index[0]] += row_dot((struct row){values, OPD_FLOAT64, 1, filter.length}, filter);
        }
        (void)index_next(window->rank, window->kernel, index + 2);
    }
    row_store(&result, sums);
}

static opd_status supports_deformable(const opd_call *call, opd_estimate *estimate,
                                      opd_error *error)
{
    const opd_value *weights = call->node->inputs[WEIGHTS];
    double terms = (double)opd_shape_count(weights->rank - 1, weights->shape + 1);

    (void)error;
    return estimate_plain(call, 2 * terms * (double)value_count(call->node->outputs[0]), estimate);
}

static opd_status bind_deformable(opd_call *call, opd_error *error)
{
    double channels = (double)(call->inputs[X]->shape[1] + call->outputs[0]->shape[1]);

    return reserve_doubles(call, channels * call->host->threads, error);
}

static opd_status run_deformable(const opd_call *call, opd_error *error)
{
    struct deformable layer = {.call = call,
                               .offset_groups = node_int(call->node, "offset_group", 1)};

    TRY(window_read(&layer.window, call->node, error));
    layer.taps = opd_shape_count(layer.window.rank, layer.window.kernel);
    for_each_part(call->host, (const opd_tensor *[]){call->outputs[0]}, 1, OPD_BIT(1),
                  convolve_pixel, &layer);
    return OPD_OK;
}

static const opd_operator operators[] = {
    {OPERATOR("DeformConv", 19, 0), ARITY(3, 5, 1, 1),
     ATTRIBUTES(WINDOW_RULES, INTS("kernel_shape"), INT("group"), INT("offset_group")),
     .infer = infer_deformable, .batch = batch_deformable},
};

static const opd_kernel kernels[] = {
    {KERNEL("DeformConv", strided_floats), THREADED, .supports = supports_deformable,
     .bind = bind_deformable, .run = run_deformable},
};

const opd_table deformable_table = TABLE(operators, kernels);

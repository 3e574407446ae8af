/* Conv and ConvTranspose. Both gather: each output pixel sums the taps that reach it. */
#include "plugins/reference/nn/window_taps.h"

struct convolution {
    const opd_call *call;
    struct window window;
    bool transposed;
    opd_tensor weights; /* in double: taps outermost, output channels innermost */
    double *scratch;    /* for each thread, the channels of an input and of an output pixel */
};

static opd_status supports_convolution(const opd_call *call, opd_estimate *estimate,
                                       opd_error *error)
{
    const opd_node *node = call->node;
    const opd_value *image = node_is(node, "Conv") ? node->outputs[0] : node->inputs[0];
    double pixels =
        (double)image->shape[0] * (double)opd_shape_count(image->rank - 2, image->shape + 2);

    (void)error;
    return estimate_plain(call, 2 * pixels * (double)value_count(node->inputs[1]), estimate);
}

static opd_status bind_convolution(opd_call *call, opd_error *error)
{
    double channels = (double)(call->inputs[0]->shape[1] + call->outputs[0]->shape[1]);

    return reserve_doubles(
        call, (double)tensor_count(call->inputs[1]) + channels * call->host->threads, error);
}

static opd_tensor widen_weights(const opd_call *call, bool transposed)
{
    const opd_tensor *weights = call->inputs[1];
    opd_tensor wide =
        tensor_contiguous(call->workspace, OPD_FLOAT64, weights->rank, weights->shape);

    for (int axis = 2; axis < wide.rank; axis++) {
        wide.strides[axis] *= wide.shape[0] * wide.shape[1];
    }
    wide.strides[0] = transposed ? wide.shape[1] : 1;
    wide.strides[1] = transposed ? 1 : wide.shape[0];
    tensor_copy(call->host, &wide, weights);
    return wide;
}

static void add_tap(const struct convolution *convolution, const double *restrict pixel,
                    const double *restrict weights, double *restrict sums, int64_t inputs,
                    int64_t outputs)
{
    int64_t channel_step = convolution->weights.strides[convolution->transposed ? 0 : 1];
    int64_t group_step = convolution->transposed ? inputs * outputs : outputs;

    for (int64_t group = 0; group < convolution->window.groups; group++) {
        for (int64_t channel = 0; channel < inputs; channel++) {
            const double *row = weights + group * group_step + channel * channel_step;
            double value = pixel[group * inputs + channel];

            for (int64_t i = 0; i < outputs; i++) {
                sums[group * outputs + i] += value * row[i];
            }
        }
    }
}

static void convolve_pixel(const struct convolution *convolution, int64_t sample,
                           const int64_t *position, double *pixel, double *sums)
{
    const struct window *window = &convolution->window;
    const opd_tensor *input = convolution->call->inputs[0];
    const opd_tensor *weights = &convolution->weights;
    int64_t inputs = window->input_channels / window->groups;
    int64_t outputs = window->output_channels / window->groups;
    int64_t index[WINDOW_MAX_RANK] = {0};
    struct row channels = tensor_row(input, 1);
    struct window_taps taps;

    if (inputs == 0 ||
        !(convolution->transposed ? taps_find_transposed : taps_find)(&taps, window, position)) {
        return;
    }
    do {
        channels.data = tensor_at(input, sample * input->strides[0] +
                                             taps_input_offset(&taps, index, input->strides + 2));
        row_load(&channels, pixel);
        add_tap(convolution, pixel,
                tensor_at(weights, taps_kernel_offset(&taps, index, weights->strides + 2)), sums,
                inputs, outputs);
    } while (index_next(taps.rank, taps.count, index));
}

static void convolve_pixels(void *context, int64_t begin, int64_t end, size_t thread)
{
    const struct convolution *convolution = context;
    const struct window *window = &convolution->window;
    const opd_tensor *bias = call_input(convolution->call, 2);
    opd_tensor pixels = *convolution->call->outputs[0];
    struct row channels = tensor_row(&pixels, 1);
    double *sums = convolution->scratch + thread * (window->input_channels + channels.length);
    int64_t index[OPD_MAX_RANK] = {0};

    pixels.shape[1] = 1;
    index_from_position(pixels.rank, pixels.shape, begin, index);
    for (int64_t i = begin; i < end; i++) {
        memset(sums, 0, (size_t)channels.length * sizeof *sums);
        if (bias) {
            row_load(&(struct row){bias->data, bias->dtype, bias->strides[0], channels.length},
                     sums);
        }
        convolve_pixel(convolution, index[0], index + 2, sums + channels.length, sums);
        channels.data = tensor_at(&pixels, tensor_offset(&pixels, index));
        row_store(&channels, sums);
        (void)index_next(pixels.rank, pixels.shape, index);
    }
}

static opd_status run_convolution(const opd_call *call, opd_error *error)
{
    struct convolution convolution = {.call = call, .transposed = !node_is(call->node, "Conv")};
    const opd_tensor *output = call->outputs[0];
    int64_t weight_count = tensor_count(call->inputs[1]);

    TRY(window_read(&convolution.window, call->node, error));
    convolution.weights = widen_weights(call, convolution.transposed);
    convolution.scratch = (double *)call->workspace + weight_count;
    parallel_for(call->host, tensor_count(output) / output->shape[1], (double)weight_count,
                 convolve_pixels, &convolution);
    return OPD_OK;
}

#define CONVOLUTION_RULES WINDOW_RULES, INTS("kernel_shape"), INT("group")

static const opd_operator operators[] = {
    {OPERATOR("Conv", 1, 0), ARITY(2, 3, 1, 1), ATTRIBUTES(CONVOLUTION_RULES),
     .infer = infer_windowed, .batch = batch_images},
    {OPERATOR("ConvTranspose", 1, 0), ARITY(2, 3, 1, 1),
     ATTRIBUTES(CONVOLUTION_RULES, INTS("output_padding"), INTS("output_shape")),
     .infer = infer_windowed, .batch = batch_images},
};

static const opd_kernel kernels[] = {
    {KERNEL("Conv", strided_floats), THREADED, .supports = supports_convolution,
     .bind = bind_convolution, .run = run_convolution},
    {KERNEL("ConvTranspose", strided_floats), THREADED, .supports = supports_convolution,
     .bind = bind_convolution, .run = run_convolution},
};

const opd_table convolution_table = TABLE(operators, kernels);

/* The int8 kernels for Conv, ConvTranspose, Gemm and MatMul with constant weights, as layer.h takes
 * them. */
#include "plugins/simd/int8/conv.h"

#include "plugins/common/linear.h"

#define STEM_CHANNELS 8 /* at most */
#define MAX_PHASES 64

void int8_conv_claim(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    (void)kernel;
    if (node->inputs[1]->quantization) {
        quantized_offer(offer, node, 1, QUANTIZED_ALL);
    }
}

void int8_conv_estimate(const opd_call *call, double arithmetic, int64_t packed,
                        opd_estimate *estimate)
{
    const opd_region *region = call->region;
    const opd_value *weights = call->node->inputs[1];
    double ends = value_bytes(region->inputs[FUSED_INPUT_X]) + value_bytes(region_output(region));

    estimate->cost = overlapped(arithmetic, ((double)packed + ends / 2) / sizeof(float));
    estimate->flops = 2.0 * (double)value_count(call->node->outputs[0]) *
                      (double)opd_shape_count(weights->rank - 1, weights->shape + 1);
}

static opd_status read_conv(struct int8_layer *layer, const opd_call *call, int64_t phase,
                            opd_error *error)
{
    struct conv conv;
    opd_status status = conv_read_node(&conv, call->node, error);
    const int64_t *output = conv.window.output;
    const int64_t *kernel = conv.window.kernel;

    (void)phase;
    if (status) {
        return status;
    }
    *layer = (struct int8_layer){
        .window = conv.window,
        .samples = conv.samples,
        .phases = 1,
        .planar = !call_is_channels_last(call),
        .sample_pixels = conv.output_pixels,
        .pixel_steps = {output[HEIGHT] * output[WIDTH], output[WIDTH], 1},
        .group_step = conv.group_outputs * conv.group_inputs * conv.taps,
        .output_step = conv.group_inputs * conv.taps,
        .input_step = conv.taps,
        .tap_steps = {kernel[HEIGHT] * kernel[WIDTH], kernel[WIDTH], 1},
    };
    return OPD_OK;
}

/* ---- The stem, which rounds a float picture as it stages it ---- */

struct stem_offer {
    opd_offer base;
    opd_offer *host;
    const opd_node *rounding;
};

static void prepend_rounding(opd_offer *offer, const opd_region *region)
{
    const struct stem_offer *stem = (const struct stem_offer *)offer;
    const opd_node *nodes[1 + QUANTIZED_MAX_NODES] = {stem->rounding};
    const opd_value *inputs[QUANTIZED_INPUTS];
    opd_region whole = *region;

    if (region->inputs[FUSED_INPUT_X] != stem->rounding->outputs[0]) {
        return;
    }
    memcpy(nodes + 1, region->nodes, region->node_count * sizeof nodes[0]);
    memcpy(inputs, region->inputs, region->input_count * sizeof inputs[0]);
    inputs[FUSED_INPUT_X] = stem->rounding->inputs[0];
    whole.nodes = nodes;
    whole.node_count++;
    whole.heaviest++;
    whole.inputs = inputs;
    stem->host->take(stem->host, &whole);
}

static bool is_stem(const opd_node *node)
{
    return node_is(node, "Conv") && node->inputs[0]->shape[1] <= STEM_CHANNELS;
}

static void claim_stem(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    if (is_stem(node)) {
        int8_conv_claim(kernel, node, offer);
    }
}

static void claim_float_stem(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    const opd_node *next = value_sole_consumer(node->outputs[0]);
    struct stem_offer stem = {{prepend_rounding}, offer, node};
    struct quantization quantization;

    if (quantization_read(&quantization, node) && quantization_read(&quantization, next)) {
        claim_stem(kernel, value_sole_consumer(next->outputs[0]), &stem.base);
    }
}

/* ---- ConvTranspose ---- */

/* Makes one axis that of a phase: a convolution with a stride of 1, and with the taps reversed. */
static void take_phase(struct int8_layer *layer, int axis, int64_t remainder)
{
    struct window *window = &layer->window;
    struct phase_taps taps = phase_taps_find(window, axis, remainder);
    int64_t stride = window->stride[axis];
    int64_t first = ((remainder - window->pad_begin[axis]) % stride + stride) % stride;
    int64_t last_tap = taps.first + most(0, taps.count - 1) * taps.step;

    layer->first_pixel += first * layer->pixel_steps[axis];
    layer->pixel_steps[axis] *= stride;
    layer->first_weight += last_tap * layer->tap_steps[axis];
    layer->tap_steps[axis] *= -taps.step;
    window->output[axis] = divide_up(most(0, window->output[axis] - first), stride);
    window->pad_begin[axis] =
        (last_tap * window->dilation[axis] - first - window->pad_begin[axis]) / stride;
    window->dilation[axis] = most(1, taps.step * window->dilation[axis] / stride);
    window->kernel[axis] = taps.count;
    window->stride[axis] = 1;
}

static opd_status read_transposed(struct int8_layer *layer, const opd_call *call, int64_t phase,
                                  opd_error *error)
{
    const struct window *window = &layer->window;
    const int64_t *stride = window->stride;
    opd_status status = read_conv(layer, call, 0, error);

    if (status) {
        return status;
    }
    if ((double)stride[DEPTH] * (double)stride[HEIGHT] * (double)stride[WIDTH] > MAX_PHASES) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the strides' product is above %d", MAX_PHASES);
    }
    layer->phases = opd_shape_count(AXES, stride);
    layer->output_step = layer->input_step;
    layer->input_step *= window->output_channels / window->groups;
    for (int axis = WIDTH; axis >= 0; axis--) {
        int64_t remainder = phase % stride[axis];

        phase /= stride[axis];
        take_phase(layer, axis, remainder);
    }
    return OPD_OK;
}

/* ---- Gemm and MatMul ---- */

static void claim_linear(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    (void)kernel;
    if (node->inputs[1]->quantization) {
        quantized_offer(offer, node, node->outputs[0]->rank - 1, QUANTIZED_ALL);
    }
}

static opd_status read_linear(struct int8_layer *layer, const opd_call *call, int64_t phase,
                              opd_error *error)
{
    struct linear linear;
    opd_status status = linear_read(&linear, &(opd_region){.nodes = &call->node}, error);

    (void)phase;
    if (status) {
        return status;
    }
    if (linear.rows == 0 || linear.depth == 0 || linear.columns == 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the input or the output is empty");
    }
    *layer = (struct int8_layer){
        .window = {.groups = 1, .input_channels = linear.depth, .output_channels = linear.columns},
        .samples = linear.rows,
        .phases = 1,
        .sample_pixels = 1,
        .pixel_steps = {1, 1, 1},
        .output_step = linear.transposed ? linear.depth : 1,
        .input_step = linear.transposed ? 1 : linear.columns,
    };
    window_widen(&layer->window, AXES);
    return OPD_OK;
}

const struct int8_layer_kind int8_conv_kind = {read_conv, pixel_pitch};
static const struct int8_layer_kind transposed_kind = {read_transposed, pixel_pitch};
static const struct int8_layer_kind linear_kind = {read_linear, linear_pitch};

static const opd_signature pixels[] = {INT8_LAYER_SIGNATURE(PIXELS, QUANTIZED_ELEMENTS, AS_PIXELS)};
static const opd_signature planes[] = {INT8_LAYER_SIGNATURE(PIXELS, QUANTIZED_ELEMENTS)};
static const opd_signature rows[] = {INT8_LAYER_SIGNATURE(ROWS, QUANTIZED_ELEMENTS, AS_ROWS)};

static const opd_signature floats[] = {
    INT8_LAYER_SIGNATURE(PIXELS, .dtypes = OPD_BIT(OPD_FLOAT32), AS_PIXELS),
    INT8_LAYER_SIGNATURE(PIXELS, .dtypes = OPD_BIT(OPD_FLOAT32)),
};

#define LAYER_KERNEL(kernel_name, first, then, how, claimer, kind)                                 \
    {                                                                                              \
        PACKING_KERNEL, .name = (kernel_name), .op = (first), .fuses = first then INT8_FUSES,      \
                        .flags = OPD_KERNEL_THREADED, SIGNATURES(how), .claim = (claimer),         \
                        .data = &(kind), .supports = int8_layer_supports,                          \
                        .prepare = int8_layer_prepare, .bind = int8_layer_bind,                    \
                        .run = int8_layer_run,                                                     \
    }

static const opd_kernel kernels[] = {
    LAYER_KERNEL("direct_int8", "Conv", "", pixels, int8_conv_claim, int8_conv_kind),
    LAYER_KERNEL("stem_int8", "Conv", "", planes, claim_stem, int8_conv_kind),
    LAYER_KERNEL("stem_int8", "QuantizeLinear", " DequantizeLinear Conv", floats, claim_float_stem,
                 int8_conv_kind),
    LAYER_KERNEL("phases_int8", "ConvTranspose", "", pixels, int8_conv_claim, transposed_kind),
    LAYER_KERNEL("linear_int8", "Gemm", "", rows, claim_linear, linear_kind),
    LAYER_KERNEL("linear_int8", "MatMul", "", rows, claim_linear, linear_kind),
};

DEFINE_TABLE(int8_conv, kernels);

/* NNCF gives the input of a depthwise convolution a scale for each channel. Each channel meets only
 * its own weights there, so the scales can move into those, and their reciprocals into a Mul before
 * the rounding. That leaves one scale, as integer kernels need it. */
#include <math.h>

#include "daemon/base/memory.h"
#include "daemon/engine/passes/quantized_nodes.h"
#include "daemon/engine/passes/quantized_weights.h"

struct scaled_input {
    struct node *quantize;
    struct node *dequantize;
    struct node *convolution;
    int64_t channels;
    const float *scales;
};

static bool is_vector(const struct value *value, int64_t count)
{
    return value && value->constant && value->base.rank == 1 && value->base.shape[0] == count;
}

static bool has_channel_parameters(const struct node *node, int64_t channels)
{
    return node_int_attribute(node, "axis", 1) == 1 && !node_int_attribute(node, "block_size", 0) &&
           !node_int_attribute(node, "output_dtype", 0) && is_vector(node_in(node, 1), channels) &&
           node->inputs[1]->dtype == OPD_FLOAT32 && is_vector(node_in(node, 2), channels) &&
           opd_dtype_size(node->inputs[2]->dtype) == 1;
}

static bool find_pattern(struct scaled_input *input, struct node *quantize)
{
    struct node *dequantize =
        node_has_op(quantize, "QuantizeLinear") ? sole_reader(node_out(quantize, 0)) : NULL;
    struct node *convolution =
        node_has_op(dequantize, "DequantizeLinear") ? sole_reader(node_out(dequantize, 0)) : NULL;
    const opd_value *weights = node_has_op(convolution, "Conv") ? convolution->inputs[1] : NULL;
    int64_t channels = weights ? node_int_attribute(convolution, "group", 1) : 0;

    *input = (struct scaled_input){quantize, dequantize, convolution, channels, NULL};
    return channels > 1 && weights->quantization && weights->rank >= 3 && weights->shape[1] == 1 &&
           weights->shape[0] % channels == 0 &&
           node_in(convolution, 0) == node_out(dequantize, 0) &&
           has_channel_parameters(quantize, channels) &&
           has_channel_parameters(dequantize, channels) &&
           quantize->inputs[2]->dtype == dequantize->inputs[2]->dtype;
}

/* Whether both nodes have the same positive scales, and one zero point for all channels. */
static bool read_scales(struct rewriter *rewriter, struct scaled_input *input)
{
    for (size_t i = 1; i <= 2; i++) {
        rewriter->failed = rewriter->failed ||
                           value_hold_data(node_in(input->quantize, i), rewriter->error) ||
                           value_hold_data(node_in(input->dequantize, i), rewriter->error);
    }
    const float *others = input->dequantize->inputs[1]->data;
    const uint8_t *first = input->quantize->inputs[2]->data;
    const uint8_t *second = input->dequantize->inputs[2]->data;
    bool fits = !rewriter->failed;

    input->scales = input->quantize->inputs[1]->data;
    for (int64_t i = 0; fits && i < input->channels; i++) {
        fits = isnormal(input->scales[i]) && input->scales[i] > 0 &&
               others[i] == input->scales[i] && first[i] == first[0] && second[i] == first[0];
    }
    return fits;
}

static float clip_bound(const struct node *clip, size_t index, float absent)
{
    const struct value *bound = node_in(clip, index);

    if (!bound) {
        return absent;
    }
    bool known = bound->base.data && bound->base.dtype == OPD_FLOAT32 && value_bytes(bound) > 0;

    return known ? *(const float *)bound->base.data : NAN;
}

/* Whether the rounding saturates wherever this node clamps. Without the clamp, the Mul joins the
 * convolution before it. */
static bool is_needless_clamp(const struct scaled_input *input, const struct node *node)
{
    bool clips = node_has_op(node, "Clip") && node->base.attribute_count == 0;
    const opd_value *zero_point = input->quantize->inputs[2];
    int below = *(const uint8_t *)zero_point->data ^ (zero_point->dtype == OPD_INT8 ? SIGN_BIT : 0);
    bool needless = clips || node_has_op(node, "Relu");

    for (int64_t i = 0; needless && i < input->channels; i++) {
        float low = clips ? clip_bound(node, 1, -INFINITY) : 0;
        float high = clips ? clip_bound(node, 2, INFINITY) : INFINITY;

        needless = nearbyintf(low / input->scales[i]) <= (float)-below &&
                   nearbyintf(high / input->scales[i]) >= (float)(UINT8_MAX - below);
    }
    return needless;
}

static opd_status scale_weights(struct graph *graph, const struct scaled_input *input,
                                opd_error *error)
{
    const struct value *old = node_in(input->convolution, 1);
    int64_t count = old->base.shape[0];
    struct value *weights = graph_add_value(graph, old->base.name);

    if (!weights || value_set_shape(weights, OPD_FLOAT32, old->base.rank, old->base.shape, error)) {
        return weights ? error->status : FAIL_NO_MEMORY(error);
    }
    struct constant *factors = constant_new((size_t)count * sizeof(double));

    for (int64_t i = 0; factors && i < count; i++) {
        ((double *)factors->data)[i] = input->scales[i / (count / input->channels)];
    }
    input->convolution->inputs[1] = &weights->base;
    return value_set_constant(weights, constant_new_scaled(old->constant, factors), error);
}

static opd_status scale_input(struct rewriter *rewriter, const struct scaled_input *input,
                              const struct declaration *multiply)
{
    struct graph *graph = rewriter->graph;
    const struct node *before = producer_of(node_in(input->quantize, 0));
    const opd_value *x = (is_needless_clamp(input, before) ? before : input->quantize)->inputs[0];
    int64_t shape[OPD_MAX_RANK] = {input->channels, 1, 1, 1, 1, 1, 1, 1};
    struct value *reciprocals =
        graph_add_constant(graph, x->name, OPD_FLOAT32, input->convolution->inputs[1]->rank - 1,
                           shape, rewriter->error);
    struct value *scaled = graph_add_value(graph, x->name);
    struct node *node =
        graph_add_node(graph, multiply, OPD_OPSET_NEWEST, input->quantize->base.name, 2, 1);

    if (!reciprocals || !scaled || !node) {
        return FAIL_NO_MEMORY(rewriter->error);
    }
    for (int64_t i = 0; i < input->channels; i++) {
        ((float *)reciprocals->constant->data)[i] = 1 / input->scales[i];
    }
    node->origin = input->quantize->origin;
    node->inputs[0] = x;
    node->inputs[1] = &reciprocals->base;
    node_set_output(node, 0, scaled);
    input->quantize->inputs[0] = &scaled->base;
    return OPD_OK;
}

static void move_scales(struct rewriter *rewriter, struct node *node)
{
    const struct declaration *multiply = rewriter->context;
    struct scaled_input input;

    if (find_pattern(&input, node) && read_scales(rewriter, &input)) {
        const opd_value *old = node->inputs[2];
        const struct value *one = rewrite_constant(rewriter, OPD_FLOAT32, 0, &(float){1});
        const struct value *zero_point = rewrite_constant(rewriter, old->dtype, 0, old->data);

        rewriter->failed = rewriter->failed || scale_input(rewriter, &input, multiply) ||
                           scale_weights(rewriter->graph, &input, rewriter->error);
        if (!rewriter->failed) {
            node->inputs[1] = input.dequantize->inputs[1] = &one->base;
            node->inputs[2] = input.dequantize->inputs[2] = &zero_point->base;
        }
    }
    rewrite_keep(rewriter, node);
}

opd_status move_channel_scales(const struct folding *folding, struct graph *graph, opd_error *error)
{
    struct rewriter rewriter = {
        folding, graph, error,
        .context = (void *)registry_find(folding->registry, "", "Mul", OPD_OPSET_NEWEST)};

    if (rewriter.context) {
        rewrite_graph(&rewriter, move_scales);
    }
    return rewriter.failed ? error->status : OPD_OK;
}

#include "daemon/quantize/weights.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* Other runtimes keep a bias as an int32 in steps of the two scales' product. */
#define MOST_BIAS_STEPS 0x1p30F

/* The taps that join one input channel to one output channel. */
struct filter {
    int64_t offset;
    int64_t channel;
    int64_t input;
};

static struct filter filter_at(const struct quant_layer *layer, int64_t row, int64_t column)
{
    if (layer->transposed) {
        return (struct filter){(row * layer->channels + column) * layer->taps, column, row};
    }
    int64_t first_input = row / (layer->channels / layer->groups) * layer->depth;
    return (struct filter){(row * layer->depth + column) * layer->taps, row, first_input + column};
}

/* In the order of memory. */
#define FOR_EACH_FILTER(layer, row, column)                                                        \
    for (int64_t row = 0; (row) < node_in((layer)->node, 1)->base.shape[0]; (row)++)               \
        for (int64_t column = 0; (column) < node_in((layer)->node, 1)->base.shape[1]; (column)++)

/* Gives the layer a copy of its bias, if a change to that shifts each output alike. */
static opd_status copy_bias(struct pool *pool, struct quant_layer *layer, opd_error *error)
{
    const struct node *node = layer->node;
    const opd_attribute *alpha = node_find_attribute(node, "alpha");
    const opd_attribute *beta = node_find_attribute(node, "beta");
    struct value *bias = node_in(node, 2);

    if ((!node_has_op(node, "Conv") && !node_has_op(node, "Gemm")) ||
        (alpha && alpha->floats[0] != 1) || (beta && beta->floats[0] != 1) ||
        (bias &&
         (!bias->constant || bias->base.rank != 1 || bias->base.shape[0] != layer->channels))) {
        return OPD_OK;
    }
    if (bias && value_hold_data(bias, error)) {
        return error->status;
    }
    layer->bias = bias ? pool_copy(pool, bias->base.data, (size_t)layer->channels, sizeof(float))
                       : pool_allocate(pool, (size_t)layer->channels, sizeof(float));
    return layer->bias ? OPD_OK : FAIL_NO_MEMORY(error);
}

/* False if a weight is not finite. */
static bool choose_scales(struct quant_layer *layer, const float *weights, float input_scale)
{
    bool finite = true;

    FOR_EACH_FILTER (layer, row, column) {
        struct filter filter = filter_at(layer, row, column);
        float *largest = &layer->scales[filter.channel];

        for (int64_t i = filter.offset; i < filter.offset + layer->taps; i++) {
            *largest = fabsf(weights[i]) > *largest ? fabsf(weights[i]) : *largest;
            finite &= isfinite(weights[i]) != 0;
        }
    }
    for (int64_t channel = 0; channel < layer->channels; channel++) {
        float bias = layer->bias ? fabsf(layer->bias[channel]) : 0;
        float scale =
            fmaxf(layer->scales[channel] / INT8_MAX, bias / MOST_BIAS_STEPS / input_scale);

        layer->scales[channel] = fmaxf(scale, FLT_EPSILON * FLT_EPSILON);
        finite &= isfinite(scale) != 0;
    }
    return finite;
}

/* Rounding shifts each output by its errors times the inputs' means, which the bias takes back. */
static void round_weights(struct quant_layer *layer, const float *weights)
{
    FOR_EACH_FILTER (layer, row, column) {
        struct filter filter = filter_at(layer, row, column);
        float scale = layer->scales[filter.channel];
        double errors = 0;

        for (int64_t i = filter.offset; i < filter.offset + layer->taps; i++) {
            layer->integers[i] = (int8_t)lrintf(weights[i] / scale);
            errors += (double)layer->integers[i] * scale - weights[i];
        }
        if (layer->bias && layer->positions > 0) {
            layer->bias[filter.channel] -=
                (float)(errors * layer->sums[filter.input] / layer->positions);
        }
    }
}

opd_status weights_round(struct network *network, struct quant_layer *layer, opd_error *error)
{
    const struct quant_tensor *input = network_tensor(network, node_in(layer->node, 0));
    const struct value *weights = node_in(layer->node, 1);
    struct pool *pool = &network->graph.pool;

    layer->integers = pool_allocate(pool, value_bytes(weights) / sizeof(float), 1);
    layer->scales = pool_allocate(pool, (size_t)layer->channels, sizeof(float));
    if (!layer->integers || !layer->scales) {
        return FAIL_NO_MEMORY(error);
    }
    if (copy_bias(pool, layer, error) || constant_pin(weights->constant, error)) {
        return error->status;
    }
    if (input->has_range &&
        choose_scales(layer, weights->constant->data, range_rounding(input->range).scale)) {
        round_weights(layer, weights->constant->data);
    } else {
        layer->float_cause = FLOAT_NOT_FINITE;
    }
    constant_unpin(weights->constant);
    return OPD_OK;
}

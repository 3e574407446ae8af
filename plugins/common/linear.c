#include "plugins/common/linear.h"

#include "plugins/common/node.h"

static bool is_gemm(const opd_node *node)
{
    return node_is(node, "Gemm") || node_is(node, "MatMul");
}

/* The pixels that `node` merges with the channels of each sample, or 1 if their order is moot. */
static int64_t flattened_pixels(const opd_node *node)
{
    const opd_value *input = node->inputs[0];
    const opd_value *output = node->outputs[0];

    if (input->rank < 3 || output->rank != 2 || output->shape[0] != input->shape[0] ||
        input->shape[1] < 2 || value_count(input) == 0) {
        return 1;
    }
    return opd_shape_count(input->rank - 2, input->shape + 2);
}

void linear_offer(opd_offer *offer, const opd_node *node, uint32_t takes)
{
    const opd_node *gemm = is_gemm(node) ? node : value_sole_consumer(node->outputs[0]);

    if (!is_gemm(gemm) || gemm->outputs[0]->rank == 0) {
        return;
    }
    bool flattens = gemm != node;

    if (flattens && (gemm->inputs[0] != node->outputs[0] || flattened_pixels(node) == 1)) {
        return;
    }
    const opd_node *nodes[] = {node, gemm};
    const opd_value *inputs[] = {node->inputs[0], gemm->inputs[1], node_input(gemm, 2)};
    opd_region head = {
        .size = sizeof head,
        .nodes = nodes,
        .node_count = flattens ? 2 : 1,
        .inputs = inputs,
        .input_count = COUNT_OF(inputs),
        .heaviest = flattens ? 1 : 0,
    };

    post_ops_offer_region(offer, &head, gemm->outputs[0]->rank - 1, takes);
}

opd_status linear_read(struct linear *linear, const opd_region *region, opd_error *error)
{
    const opd_node *node = region->nodes[region->heaviest];
    const opd_value *input = node->inputs[0];
    const opd_value *weights = node->inputs[1];
    const opd_value *bias = node_input(node, 2);

    if (weights->rank != 2) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the weights have rank %d, not 2", weights->rank);
    }
    if (node_int(node, "transA", 0)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the input is transposed");
    }
    if (bias && bias->rank == 2 && bias->shape[0] != 1) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the bias differs between rows");
    }
    bool transposed = node_int(node, "transB", 0) != 0;

    *linear = (struct linear){
        .rows = opd_shape_count(input->rank - 1, input->shape),
        .depth = weights->shape[transposed ? 1 : 0],
        .columns = weights->shape[transposed ? 0 : 1],
        .pixels = region->heaviest > 0 ? flattened_pixels(region->nodes[0]) : 1,
        .transposed = transposed,
        .alpha = node_float(node, "alpha", 1),
        .beta = node_float(node, "beta", 1),
    };
    return OPD_OK;
}

void linear_column(const struct linear *linear, const opd_call *call, int64_t column, float *to,
                   int64_t stride)
{
    const float *from = call->inputs[FUSED_INPUT_WEIGHTS]->data;
    int64_t step = linear->transposed ? 1 : linear->columns;
    int64_t pixels = linear->pixels;
    int64_t channels = linear->depth / pixels;
    float alpha = linear->alpha;

    from += linear->transposed ? column * linear->depth : column;
    for (int64_t pixel = 0; pixel < pixels; pixel++) {
        for (int64_t channel = 0; channel < channels; channel++) {
            to[(pixel * channels + channel) * stride] =
                alpha * from[(channel * pixels + pixel) * step];
        }
    }
}

void linear_bias(const struct linear *linear, const opd_call *call, float *to)
{
    const opd_tensor *bias = linear->beta != 0 ? call_input(call, FUSED_INPUT_HEAD_BIAS) : NULL;
    int64_t step = bias && tensor_count(bias) > 1 ? 1 : 0;

    for (int64_t column = 0; column < linear->columns; column++) {
        to[column] = bias ? linear->beta * ((const float *)bias->data)[column * step] : 0;
    }
    post_ops_add_bias(call, linear->columns, to);
}

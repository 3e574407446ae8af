#include "plugins/common/post_ops.h"

#include "plugins/common/node.h"

/* A tag holds where the activation's nodes start in the region, how many they are, and whether the
 * residual follows them. */
#define TAG(start, count) ((uint64_t)(start) | (uint64_t)(count) << 8)
#define TAG_START(tag) ((size_t)((tag)&0xff))
#define TAG_COUNT(tag) ((size_t)((tag) >> 8 & 0xff))
#define TAG_RESIDUAL_LAST (1U << 16)

struct chain {
    opd_offer *offer;
    opd_region region;
    const opd_node *nodes[POST_OPS_MAX_HEAD + 2 + ACTIVATION_MAX_NODES];
    const opd_value *inputs[FUSED_INPUTS];
};

static const opd_value *result_of(const struct chain *chain)
{
    return chain->nodes[chain->region.node_count - 1]->outputs[0];
}

static void offer_so_far(struct chain *chain)
{
    size_t count = FUSED_INPUTS;

    while (count > 0 && !chain->inputs[count - 1]) {
        count--;
    }
    chain->region.input_count = count;
    chain->offer->take(chain->offer, &chain->region);
}

const opd_value *post_ops_addend(const opd_value *value)
{
    const opd_node *add = value_sole_consumer(value);

    /* Before opset 7, `axis` moves the second operand. */
    if (!node_is(add, "Add") || node_attribute(add, "axis") ||
        !value_same_shape(add->outputs[0], value)) {
        return NULL;
    }
    return add->inputs[add->inputs[0] == value];
}

static void append_add(struct chain *chain, size_t input, const opd_value *addend)
{
    const opd_node *add = value_sole_consumer(result_of(chain));

    chain->nodes[chain->region.node_count++] = add;
    chain->inputs[input] = addend;
    offer_so_far(chain);
}

bool post_ops_is_bias(const opd_value *addend, const opd_value *result, int axis)
{
    int own_axis = axis - (result->rank - addend->rank);
    int64_t along = own_axis >= 0 ? addend->shape[own_axis] : 1;

    return (addend->flags & OPD_VALUE_CONSTANT) && along == result->shape[axis] &&
           value_count(addend) == along;
}

static void fuse_bias(struct chain *chain, int axis)
{
    const opd_value *result = result_of(chain);
    const opd_value *bias = post_ops_addend(result);

    if (bias && post_ops_is_bias(bias, result, axis)) {
        append_add(chain, FUSED_INPUT_BIAS, bias);
    }
}

static void fuse_residual(struct chain *chain)
{
    const opd_value *residual = post_ops_addend(result_of(chain));

    if (residual && value_same_shape(residual, result_of(chain))) {
        append_add(chain, FUSED_INPUT_RESIDUAL, residual);
    }
}

static bool fuse_activation(struct chain *chain, uint32_t takes)
{
    size_t start = chain->region.node_count;
    struct activation activation = activation_none();
    size_t count = activation_follow(&activation, result_of(chain), chain->nodes + start);

    if (count == 0 || !(takes & OPD_BIT(activation.kind))) {
        return false;
    }
    chain->region.node_count += count;
    chain->region.tag = TAG(start, count);
    offer_so_far(chain);
    return true;
}

void post_ops_offer_region(opd_offer *offer, const opd_region *head, int axis, uint32_t takes)
{
    struct chain chain = {.offer = offer, .region = *head};

    if (head->node_count > POST_OPS_MAX_HEAD || head->input_count > FUSED_INPUT_BIAS) {
        return;
    }
    memcpy(chain.nodes, head->nodes, head->node_count * sizeof chain.nodes[0]);
    memcpy(chain.inputs, head->inputs, head->input_count * sizeof chain.inputs[0]);
    chain.region.nodes = chain.nodes;
    chain.region.inputs = chain.inputs;
    chain.region.tag = 0;
    offer_so_far(&chain);

    if (takes & POST_OPS_BIAS) {
        fuse_bias(&chain, axis);
    }
    if (takes & POST_OPS_RESIDUAL) {
        fuse_residual(&chain);
    }
    if (fuse_activation(&chain, takes) && (takes & POST_OPS_RESIDUAL_LAST) &&
        !chain.inputs[FUSED_INPUT_RESIDUAL]) {
        chain.region.tag |= TAG_RESIDUAL_LAST;
        fuse_residual(&chain);
    }
}

void post_ops_offer(opd_offer *offer, const opd_node *head, int axis, uint32_t takes)
{
    opd_region region = {
        .size = sizeof region,
        .nodes = &head,
        .node_count = 1,
        .inputs = head->inputs,
        .input_count = head->input_count,
    };

    post_ops_offer_region(offer, &region, axis, takes);
}

static const opd_value *region_input(const opd_region *region, size_t index)
{
    return index < region->input_count ? region->inputs[index] : NULL;
}

void post_ops_read(struct post_ops *post_ops, const opd_region *region)
{
    size_t start = TAG_START(region->tag);

    *post_ops = (struct post_ops){
        .bias = region_input(region, FUSED_INPUT_BIAS),
        .residual = region_input(region, FUSED_INPUT_RESIDUAL),
        .residual_last = (region->tag & TAG_RESIDUAL_LAST) != 0,
        .activation = activation_none(),
    };
    if (TAG_COUNT(region->tag) == 1) {
        activation_read(&post_ops->activation, region->nodes[start]);
    } else if (TAG_COUNT(region->tag) > 1) {
        const opd_node *nodes[ACTIVATION_MAX_NODES];

        activation_match(&post_ops->activation, region->nodes[start - 1]->outputs[0], nodes);
    }
}

void post_ops_add_bias(const opd_call *call, int64_t channels, float *sums)
{
    const opd_tensor *bias = call_input(call, FUSED_INPUT_BIAS);

    for (int64_t channel = 0; bias && channel < channels; channel++) {
        sums[channel] += ((const float *)bias->data)[channel];
    }
}

#include "plugins/common/tail.h"

#include "plugins/common/node.h"

/* A tag holds where the activation's nodes start in the region, how many they are, and whether the
 * residual follows them. */
#define TAG(start, count) ((uint64_t)(start) | (uint64_t)(count) << 8)
#define TAG_START(tag) ((size_t)((tag)&0xff))
#define TAG_COUNT(tag) ((size_t)((tag) >> 8 & 0xff))
#define TAG_RESIDUAL_LAST (1U << 16)

struct growth {
    opd_offer *offer;
    opd_region region;
    const opd_node *nodes[TAIL_MAX_HEAD + 2 + ACTIVATION_MAX_NODES];
    const opd_value *inputs[TAIL_INPUTS];
};

static const opd_value *result_of(const struct growth *growth)
{
    return growth->nodes[growth->region.node_count - 1]->outputs[0];
}

static void offer_so_far(struct growth *growth)
{
    size_t count = TAIL_INPUTS;

    while (count > 0 && !growth->inputs[count - 1]) {
        count--;
    }
    growth->region.input_count = count;
    growth->offer->take(growth->offer, &growth->region);
}

/* What is added to `value` by its only consumer, or NULL. */
static const opd_value *addend_of(const opd_value *value)
{
    const opd_node *add = value_sole_consumer(value);

    /* Before opset 7, `axis` moves the second operand. */
    if (!node_is(add, "Add") || node_attribute(add, "axis") ||
        !value_same_shape(add->outputs[0], value)) {
        return NULL;
    }
    return add->inputs[add->inputs[0] == value];
}

static void append_add(struct growth *growth, size_t input, const opd_value *addend)
{
    const opd_node *add = value_sole_consumer(result_of(growth));

    growth->nodes[growth->region.node_count++] = add;
    growth->inputs[input] = addend;
    offer_so_far(growth);
}

static void grow_bias(struct growth *growth, int axis)
{
    const opd_value *result = result_of(growth);
    const opd_value *bias = addend_of(result);

    if (!bias || !(bias->flags & OPD_VALUE_CONSTANT)) {
        return;
    }
    int own_axis = axis - (result->rank - bias->rank);
    int64_t along = own_axis >= 0 ? bias->shape[own_axis] : 1;

    if (along == result->shape[axis] && value_count(bias) == along) {
        append_add(growth, TAIL_INPUT_BIAS, bias);
    }
}

static void grow_residual(struct growth *growth)
{
    const opd_value *residual = addend_of(result_of(growth));

    if (residual && value_same_shape(residual, result_of(growth))) {
        append_add(growth, TAIL_INPUT_RESIDUAL, residual);
    }
}

static bool grow_activation(struct growth *growth, uint32_t takes)
{
    const opd_value *result = result_of(growth);
    const opd_node *next = value_sole_consumer(result);
    size_t start = growth->region.node_count;
    size_t count = 1;
    struct activation activation = activation_none();

    if (activation_read(&activation, next) && next->inputs[0] == result) {
        growth->nodes[start] = next;
    } else {
        count = activation_match(&activation, result, growth->nodes + start);
    }
    if (count == 0 || !(takes & OPD_BIT(activation.kind))) {
        return false;
    }
    growth->region.node_count += count;
    growth->region.tag = TAG(start, count);
    offer_so_far(growth);
    return true;
}

void tail_offer_region(opd_offer *offer, const opd_region *head, int axis, uint32_t takes)
{
    struct growth growth = {.offer = offer, .region = *head};

    if (head->node_count > TAIL_MAX_HEAD || head->input_count > TAIL_INPUT_BIAS) {
        return;
    }
    memcpy(growth.nodes, head->nodes, head->node_count * sizeof growth.nodes[0]);
    memcpy(growth.inputs, head->inputs, head->input_count * sizeof growth.inputs[0]);
    growth.region.nodes = growth.nodes;
    growth.region.inputs = growth.inputs;
    growth.region.tag = 0;
    offer_so_far(&growth);

    if (takes & TAIL_BIAS) {
        grow_bias(&growth, axis);
    }
    if (takes & TAIL_RESIDUAL) {
        grow_residual(&growth);
    }
    if (grow_activation(&growth, takes) && (takes & TAIL_RESIDUAL_LAST) &&
        !growth.inputs[TAIL_INPUT_RESIDUAL]) {
        growth.region.tag |= TAG_RESIDUAL_LAST;
        grow_residual(&growth);
    }
}

void tail_offer(opd_offer *offer, const opd_node *head, int axis, uint32_t takes)
{
    opd_region region = {
        .size = sizeof region,
        .nodes = &head,
        .node_count = 1,
        .inputs = head->inputs,
        .input_count = head->input_count,
    };

    tail_offer_region(offer, &region, axis, takes);
}

static const opd_value *region_input(const opd_region *region, size_t index)
{
    return index < region->input_count ? region->inputs[index] : NULL;
}

void tail_read(struct tail *tail, const opd_region *region)
{
    size_t start = TAG_START(region->tag);

    *tail = (struct tail){
        .bias = region_input(region, TAIL_INPUT_BIAS),
        .residual = region_input(region, TAIL_INPUT_RESIDUAL),
        .residual_last = (region->tag & TAG_RESIDUAL_LAST) != 0,
        .activation = activation_none(),
    };
    if (TAG_COUNT(region->tag) == 1) {
        activation_read(&tail->activation, region->nodes[start]);
    } else if (TAG_COUNT(region->tag) > 1) {
        const opd_node *nodes[ACTIVATION_MAX_NODES];

        activation_match(&tail->activation, region->nodes[start - 1]->outputs[0], nodes);
    }
}

void tail_add_bias(const opd_call *call, int64_t channels, float *sums)
{
    const opd_tensor *bias = call_input(call, TAIL_INPUT_BIAS);

    for (int64_t channel = 0; bias && channel < channels; channel++) {
        sums[channel] += ((const float *)bias->data)[channel];
    }
}

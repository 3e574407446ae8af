#include "daemon/quantize/placement.h"

#include <math.h>

static bool is_int8_layer(const struct quant_node *described)
{
    return described->layer && described->layer->float_cause == FLOAT_NOT;
}

static bool passes_integers(const struct quant_node *described)
{
    return described->role != ROLE_FLOAT && described->role != ROLE_LAYER;
}

static bool has_wanted_output(const struct network *network, const struct node *node)
{
    bool wanted = false;

    for (size_t i = 0; i < node->base.output_count; i++) {
        wanted |= network_tensor(network, node_out(node, i))->wanted;
    }
    return wanted;
}

static void spread_wanted(struct network *network, const struct node *node)
{
    const struct quant_node *described = &network->nodes[node->index];
    bool wants = is_int8_layer(described) ||
                 (passes_integers(described) && has_wanted_output(network, node));

    for (size_t i = 0; i < node->base.input_count; i++) {
        const struct value *input = network_operand(network, node, i);

        if (input) {
            network_tensor(network, input)->wanted |= wants;
            network_tensor(network, input)->read_in_float |= described->layer && !wants;
        }
    }
}

static void spread_available(struct network *network, const struct node *node)
{
    struct quant_node *described = &network->nodes[node->index];
    bool available = is_int8_layer(described);

    for (size_t i = 0; passes_integers(described) && i < node->base.input_count; i++) {
        const struct value *input = network_operand(network, node, i);

        available |= input && network_tensor(network, input)->available;
    }
    described->on_integers = is_int8_layer(described);
    if (described->role == ROLE_MOVE || described->role == ROLE_COMBINE) {
        described->on_integers = available && has_wanted_output(network, node);
        available = described->on_integers;
    }
    for (size_t i = 0; i < node->base.output_count; i++) {
        network_tensor(network, node_out(node, i))->available = available;
    }
}

/* The int8 layer whose sums and bias `value` is, if nothing else reads them; or NULL. */
static const struct node *bare_layer(const struct network *network, const struct value *value)
{
    const struct node *node = node_of(value->base.producer);

    if (!node || value->base.consumer_count != 1) {
        return NULL;
    }
    if (network->nodes[node->index].role == ROLE_AFFINE) {
        return bare_layer(network, node_in(node, node_in(node, 0)->constant ? 1 : 0));
    }
    return is_int8_layer(&network->nodes[node->index]) ? node : NULL;
}

/* The later of the layers that an Add reads does the sum in its epilogue. */
static bool is_fused_operand(const struct network *network, const struct node *node, size_t index)
{
    if (!node_has_op(node, "Add")) {
        return false;
    }
    const struct node *layer = bare_layer(network, node_in(node, index));
    const struct node *other = bare_layer(network, node_in(node, !index));
    return layer && (!other || other->index < layer->index);
}

static size_t find_leader(const struct network *network, size_t id)
{
    while (network->tensors[id].leader != id) {
        id = network->tensors[id].leader;
    }
    return id;
}

static void share_scale(struct network *network, size_t id, size_t other)
{
    struct quant_tensor *joined = &network->tensors[find_leader(network, other)];
    size_t leader = find_leader(network, id);
    struct uint8_range *range = &network->tensors[leader].shared_range;

    range->low = fminf(range->low, joined->shared_range.low);
    range->high = fmaxf(range->high, joined->shared_range.high);
    joined->leader = leader;
}

static void round_operands(struct network *network, const struct node *node)
{
    for (size_t i = 0; i < node->base.input_count; i++) {
        const struct value *input = network_operand(network, node, i);

        if (input && !is_fused_operand(network, node, i)) {
            network_tensor(network, input)->rounded = network_tensor(network, input)->has_range;
        }
    }
}

/* With one scale on both sides, a move copies bytes and rounds nothing twice. */
static void share_scales(struct network *network, const struct node *node)
{
    for (size_t i = 0; i < node->base.input_count; i++) {
        const struct value *input = network_operand(network, node, i);

        for (size_t j = 0; input && j < node->base.output_count; j++) {
            if (network_tensor(network, input)->rounded &&
                network_tensor(network, node_out(node, j))->rounded) {
                share_scale(network, input->id, node_out(node, j)->id);
            }
        }
    }
}

void place_roundings(struct network *network)
{
    const struct graph *graph = &network->graph;

    for (size_t id = 0; id < graph->value_count; id++) {
        struct quant_tensor *tensor = &network->tensors[id];

        tensor->wanted = tensor->available = tensor->rounded = tensor->read_in_float = false;
        tensor->leader = id;
        tensor->shared_range = tensor->range;
    }
    for (size_t i = graph->node_count; i-- > 0;) {
        spread_wanted(network, graph->nodes[i]);
    }
    for (size_t i = 0; i < graph->node_count; i++) {
        spread_available(network, graph->nodes[i]);
        if (network->nodes[i].on_integers) {
            round_operands(network, graph->nodes[i]);
        }
    }
    for (size_t i = 0; i < graph->node_count; i++) {
        if (network->nodes[i].on_integers && network->nodes[i].role == ROLE_MOVE) {
            share_scales(network, graph->nodes[i]);
        }
    }
}

/* Once an integer kernel writes a tensor, a reader of its floats would force a second pass. */
bool reads_rounded(const struct network *network, const struct node *node, size_t index)
{
    const struct value *input = network_operand(network, node, index);
    const struct quant_tensor *tensor = input ? network_tensor(network, input) : NULL;

    return tensor && tensor->rounded &&
           (network->nodes[node->index].on_integers ||
            (tensor->available && !tensor->read_in_float));
}

struct uint8_rounding rounding_of(const struct network *network, const struct value *value)
{
    return range_rounding(network->tensors[find_leader(network, value->id)].shared_range);
}

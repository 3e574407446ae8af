#include "plugins/simd/core/region.h"

#include "plugins/common/arguments.h"

/* Regions with post-ops have their own list of inputs, which is too short for a normalisation. */
struct proxy {
    opd_offer offer;
    opd_offer *host;
    const opd_region *head;
};

static void restore_inputs(opd_offer *offer, const opd_region *region)
{
    const struct proxy *proxy = (const struct proxy *)offer;
    opd_region whole = *region;

    whole.inputs = proxy->head->inputs;
    whole.input_count = proxy->head->input_count;
    proxy->host->take(proxy->host, &whole);
}

void offer_with_activation(opd_offer *offer, const opd_region *head)
{
    struct proxy proxy = {{restore_inputs}, offer, head};
    opd_region bare = *head;

    bare.input_count = 1;
    post_ops_offer_region(&proxy.offer, &bare, 0, ACTIVATION_ALL);
}

void claim_with_activation(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    (void)kernel;
    offer_with_activation(offer, &(opd_region){
                                     .size = sizeof(opd_region),
                                     .nodes = &node,
                                     .node_count = 1,
                                     .inputs = node->inputs,
                                     .input_count = node->input_count,
                                 });
}

const opd_value *region_extend(opd_region *region, const opd_node **nodes, const char *op,
                               uint32_t axes)
{
    const opd_value *result = region_output(region);
    const opd_node *next = value_sole_consumer(result);

    if (!node_is(next, op) || legacy_broadcast_shift(next) != 0 ||
        !lies_along(other_input(next, result), result, axes)) {
        return NULL;
    }
    nodes[region->node_count++] = next;
    return other_input(next, result);
}

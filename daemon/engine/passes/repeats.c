/* Common subexpression elimination, for the nodes whose sizes depend on the data. PyTorch writes a
 * NonZero for each use of a mask. Other nodes are left alone, since a kernel can claim only those
 * whose outputs have no other reader. */
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/engine/graph/flow.h"
#include "daemon/engine/passes/passes.h"

struct merging {
    struct pool pool;
    struct map by_key;       /* the latest node with each operator and list of inputs */
    struct value **replaced; /* by value id */
    bool *follows_data;
};

static bool same_attribute(const opd_attribute *a, const opd_attribute *b)
{
    bool ints = a->type == OPD_ATTRIBUTE_INT || a->type == OPD_ATTRIBUTE_INTS;

    return b && ints && a->count == b->count &&
           memcmp(a->ints, b->ints, a->count * sizeof *a->ints) == 0;
}

/* Only attributes of integers are compared. */
static bool can_replace(const struct node *earlier, const struct node *node)
{
    bool can = earlier->base.opset == node->base.opset &&
               earlier->base.output_count == node->base.output_count &&
               earlier->base.attribute_count == node->base.attribute_count;

    for (size_t i = 0; can && i < node->base.attribute_count; i++) {
        const opd_attribute *attribute = node->base.attributes[i];

        can = same_attribute(attribute, node_find_attribute(earlier, attribute->name));
    }
    for (size_t i = 0; can && i < node->base.output_count; i++) {
        can = !(node->base.outputs[i]->flags & OPD_VALUE_OUTPUT);
    }
    return can;
}

static bool visit(struct merging *merging, struct node *node)
{
    size_t count = node->base.input_count;
    bool follows = node->declaration->table.flags & OPD_OPERATOR_DATA_DEPENDENT;

    for (size_t i = 0; i < count; i++) {
        const struct value *input = node_in(node, i);

        if (input && merging->replaced[input->id]) {
            node->inputs[i] = &merging->replaced[input->id]->base;
        }
        follows |= input && merging->follows_data[input->id];
    }
    for (size_t i = 0; i < node->base.output_count; i++) {
        merging->follows_data[node_out(node, i)->id] = follows;
    }
    if (!follows || node_flow_op(node) || node_is_random(node) ||
        node_has_op(node, "DequantizeLinear")) {
        return true;
    }
    const void **key = pool_allocate(&merging->pool, count + 1, sizeof *key);
    if (!key) {
        return false;
    }
    memcpy(key, node->inputs, count * sizeof *key);
    key[count] = node->declaration;

    const struct node *earlier = map_find(&merging->by_key, key, (count + 1) * sizeof *key);
    if (!earlier || !can_replace(earlier, node)) {
        return map_put(&merging->by_key, key, (count + 1) * sizeof *key, node);
    }
    for (size_t i = 0; i < node->base.output_count; i++) {
        merging->replaced[node_out(node, i)->id] = node_out(earlier, i);
    }
    return true;
}

opd_status merge_repeats(struct graph *graph, opd_error *error)
{
    struct merging merging = {0};

    merging.replaced = pool_allocate(&merging.pool, graph->value_count, sizeof *merging.replaced);
    merging.follows_data = pool_allocate(&merging.pool, graph->value_count, sizeof(bool));

    bool fine = merging.replaced && merging.follows_data;
    for (size_t i = 0; fine && i < graph->node_count; i++) {
        fine = visit(&merging, graph->nodes[i]);
    }
    map_fini(&merging.by_key);
    pool_fini(&merging.pool);
    return fine ? graph_link(graph, error) : FAIL_NO_MEMORY(error);
}

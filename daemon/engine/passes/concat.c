/* Makes a Concat reuse an earlier one that has its first inputs. */
#include <stdlib.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/engine/passes/passes.h"

/* The latest Concat that starts with some value, and the inputs that it had in the file. */
struct latest {
    const struct node *node;
    const opd_value **inputs;
    size_t count;
};

static bool extends(const struct node *node, const struct latest *earlier)
{
    if (!earlier->node || earlier->count < 2 || earlier->count >= node->base.input_count) {
        return false;
    }
    const opd_attribute *axis = node_find_attribute(node, "axis");
    const opd_attribute *earlier_axis = node_find_attribute(earlier->node, "axis");
    return axis && earlier_axis && axis->ints[0] == earlier_axis->ints[0] &&
           memcmp(node->inputs, earlier->inputs, earlier->count * sizeof *node->inputs) == 0;
}

static bool nest(struct graph *graph, struct node *node, struct latest *latest)
{
    struct latest earlier = *latest;

    *latest = (struct latest){node, node->inputs, node->base.input_count};
    if (!extends(node, &earlier)) {
        return true;
    }
    size_t count = node->base.input_count - earlier.count + 1;
    const opd_value **inputs =
        pool_copy(&graph->pool, node->inputs + earlier.count - 1, count, sizeof *inputs);
    if (!inputs) {
        return false;
    }
    inputs[0] = earlier.node->base.outputs[0];
    node->base.inputs = node->inputs = inputs;
    node->base.input_count = count;
    return true;
}

opd_status nest_concats(struct graph *graph, opd_error *error)
{
    struct latest *latest = calloc(graph->value_count + 1, sizeof *latest);
    bool fine = latest;

    for (size_t i = 0; fine && i < graph->node_count; i++) {
        struct node *node = graph->nodes[i];

        if (node_has_op(node, "Concat") && node_in(node, 0)) {
            fine = nest(graph, node, &latest[node_in(node, 0)->id]);
        }
    }
    free(latest);
    return fine ? graph_link(graph, error) : FAIL_NO_MEMORY(error);
}

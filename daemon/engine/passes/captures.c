/* Moves the constants that subgraphs capture into them. */
#include "daemon/engine/graph/flow.h"
#include "daemon/engine/passes/passes.h"

/* `kept` counts the node's inputs that remain. */
static opd_status sink_into(struct node *node, struct subgraph *subgraph, size_t *kept,
                            opd_error *error)
{
    struct graph *graph = &subgraph->graph;
    size_t count = graph->input_count;
    size_t next = subgraph->first_capture;

    subgraph->first_capture = *kept;
    graph->input_count = subgraph->parameter_count;
    for (size_t i = subgraph->parameter_count; i < count; i++) {
        const struct value *outer = node_in(node, next++);
        struct value *inner = graph->inputs[i];

        if (!outer->constant) {
            node->inputs[(*kept)++] = &outer->base;
            graph->inputs[graph->input_count++] = inner;
        } else if (value_set_shape(inner, outer->base.dtype, outer->base.rank, outer->base.shape,
                                   error) ||
                   value_set_constant(inner, constant_retain(outer->constant), error)) {
            return error->status;
        }
    }
    return OPD_OK;
}

opd_status sink_constants(struct graph *graph, opd_error *error)
{
    for (size_t i = 0; i < graph->node_count; i++) {
        struct node *node = graph->nodes[i];
        size_t kept = node_argument_count(node);

        for (size_t j = 0; j < node->subgraph_count; j++) {
            if (sink_into(node, &node->subgraphs[j], &kept, error)) {
                return error->status;
            }
        }
        node->base.input_count = kept;
    }
    return graph->subgraphs ? graph_link(graph, error) : OPD_OK;
}

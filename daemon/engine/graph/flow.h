/* The operators that the host computes itself, because the plugin ABI knows only tensors: control
 * flow with its subgraphs, and sequences and optional values. */
#ifndef ENGINE_GRAPH_FLOW_H
#define ENGINE_GRAPH_FLOW_H

#include "daemon/engine/graph/graph.h"

enum {
    MAX_SUBGRAPH_DEPTH = 24
};

enum flow_op {
    FLOW_NONE, /* a plugin's operator */
    FLOW_IF,
    FLOW_LOOP,
    FLOW_SCAN,
    FLOW_SEQUENCE_MAP,
    FLOW_SEQUENCE_EMPTY,
    FLOW_SEQUENCE_CONSTRUCT,
    FLOW_SEQUENCE_INSERT,
    FLOW_SEQUENCE_ERASE,
    FLOW_SEQUENCE_AT,
    FLOW_SEQUENCE_LENGTH,
    FLOW_SPLIT_TO_SEQUENCE,
    FLOW_CONCAT_FROM_SEQUENCE,
    FLOW_OPTIONAL,
    FLOW_OPTIONAL_HAS_ELEMENT,
    FLOW_OPTIONAL_GET_ELEMENT,
};

/* NULL unless the host computes this operator of ONNX's own domain. */
const struct declaration *flow_find(const char *name, int32_t opset);

enum flow_op declaration_flow_op(const struct declaration *declaration);

static inline enum flow_op node_flow_op(const struct node *node)
{
    return node->declaration->plugin ? FLOW_NONE : declaration_flow_op(node->declaration);
}

/* The attributes that hold such an operator's subgraphs, in the order of node.subgraphs, then NULL.
 */
const char *const *flow_subgraph_names(const struct declaration *declaration);

/* How many of a node's inputs are not captures. */
static inline size_t node_argument_count(const struct node *node)
{
    return node->subgraph_count ? node->subgraphs[0].first_capture : node->base.input_count;
}

/* The first of the inputs that become its body's parameters. */
size_t flow_first_parameter(const struct node *node);

/* Checks a node against its subgraphs, and sets `may_be_container` of its outputs. */
opd_status flow_check(struct node *node, opd_error *error);

#endif

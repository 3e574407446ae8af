/* Computes one node on contiguous memory, with no plan: for constant folding, and to check kernels.
 */
#ifndef ENGINE_GRAPH_EVALUATE_H
#define ENGINE_GRAPH_EVALUATE_H

#include "daemon/engine/graph/graph.h"

/* The node has been through node_infer(). `inputs` and `outputs` give each tensor's elements, with
 * room for OPD_PADDING. The kernels of the plugin that declared the operator come first. A
 * data-dependent operator lowers the shapes of its output values. */
opd_status evaluate(const opd_host *host, struct node *node, void *const *inputs,
                    void *const *outputs, opd_error *error);

#endif

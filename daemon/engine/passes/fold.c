/* Constant folding: computes the nodes whose inputs are all constant. */
#include <stdlib.h>

#include "daemon/base/memory.h"
#include "daemon/engine/graph/evaluate.h"
#include "daemon/engine/graph/flow.h"
#include "daemon/engine/graph/layout.h"
#include "daemon/engine/passes/passes.h"
#include "daemon/engine/passes/quantized_weights.h"
#include "proto/util/text.h"

/* Whether the one output is the input's own bytes, as after Reshape. */
static bool only_renames(const struct node *node)
{
    const opd_operator *table = &node->declaration->table;
    const struct value *input = node_in(node, 0);
    const struct value *output = node_out(node, 0);
    int64_t strides[OPD_MAX_RANK] = {0};
    int64_t offset = 0;

    if (!table->view || node->base.output_count != 1 || !input->constant ||
        value_bytes(input) != value_bytes(output)) {
        return false;
    }
    opd_tensor source = value_tensor(input, NULL);
    struct need dense = {order_contiguous(output->base.rank), OPD_DENSE};
    return table->view(&node->base, 0, source.strides, strides, &offset) && offset == 0 &&
           need_met(dense, &output->base, strides);
}

static opd_status make_outputs(const struct folding *folding, const struct node *node, void **data,
                               opd_error *error)
{
    for (size_t i = 0; i < node->base.output_count; i++) {
        struct value *output = node_out(node, i);

        if (value_bytes(output) > folding->max_bytes) {
            opd_error_set(
                error, OPD_TOO_LARGE, "its output of shape %s passes the limit of %zu bytes",
                list_text(output->base.rank, output->base.shape).text, folding->max_bytes);
            return node_prefix_error(node, error);
        }
        output->constant = constant_new(value_bytes(output));
        if (!output->constant) {
            return FAIL_NO_MEMORY(error);
        }
        data[i] = output->constant->data;
    }
    return OPD_OK;
}

static opd_status compute(const struct folding *folding, struct node *node, void **data,
                          opd_error *error)
{
    size_t count = node->base.input_count;
    size_t pinned = 0;
    opd_status status = make_outputs(folding, node, data + count, error);

    while (!status && pinned < count) {
        const struct value *input = node_in(node, pinned);

        if (input && input->constant) {
            status = constant_pin(input->constant, error);
            data[pinned] = input->constant->data;
        }
        pinned += !status;
    }
    status = status ? status : evaluate(folding->registry->host, node, data, data + count, error);
    while (pinned-- > 0) {
        const struct value *input = node_in(node, pinned);

        if (input && input->constant) {
            constant_unpin(input->constant);
        }
    }
    return status;
}

opd_status fold_node(const struct folding *folding, struct node *node, opd_error *error)
{
    if (only_renames(node)) {
        return value_set_constant(node_out(node, 0), constant_retain(node_in(node, 0)->constant),
                                  error);
    }
    if (fold_quantized_weights(folding, node, error)) {
        return error->status;
    }
    if (node_out(node, 0)->constant) {
        return OPD_OK;
    }
    void **data = calloc(node->base.input_count + node->base.output_count, sizeof *data);
    opd_status status = data ? compute(folding, node, data, error) : FAIL_NO_MEMORY(error);

    free(data);
    for (size_t i = 0; i < node->base.output_count; i++) {
        struct value *output = node_out(node, i);
        struct constant *made = output->constant;

        output->constant = NULL;
        if (status) {
            constant_release(made);
        } else {
            status = value_set_constant(output, made, error);
        }
    }
    return status;
}

static bool passes_through(const struct node *node)
{
    bool may_train = node->base.input_count > 2;

    return node->base.output_count == 1 &&
           (node_has_op(node, "Identity") || (node_has_op(node, "Dropout") && !may_train)) &&
           !(node_out(node, 0)->base.flags & OPD_VALUE_OUTPUT);
}

static opd_status visit(const struct folding *folding, struct node *node, struct value **aliases,
                        opd_error *error)
{
    bool constant = !node_flow_op(node) && !node_is_random(node);

    for (size_t i = 0; i < node->base.input_count; i++) {
        struct value *input = node_in(node, i);

        if (input && aliases[input->id]) {
            input = aliases[input->id];
            node->inputs[i] = &input->base;
        }
        constant &= !input || input->constant;
    }
    if (passes_through(node)) {
        aliases[node_out(node, 0)->id] = node_in(node, 0);
        return OPD_OK;
    }
    if (!constant) {
        return OPD_OK;
    }
    if (node_infer(node, error) || fold_node(folding, node, error)) {
        return folding->tolerant && !node_out(node, 0)->constant ? OPD_OK : error->status;
    }
    for (size_t i = 0; i < node->base.output_count; i++) {
        constant_spill(node_out(node, i)->constant, folding->spill);
    }
    return OPD_OK;
}

opd_status fold_constants(const struct folding *folding, struct graph *graph, opd_error *error)
{
    struct value **aliases = calloc(graph->value_count + 1, sizeof *aliases);
    opd_status status = aliases ? OPD_OK : FAIL_NO_MEMORY(error);

    for (size_t i = 0; !status && i < graph->node_count; i++) {
        status = visit(folding, graph->nodes[i], aliases, error);
    }
    free(aliases);
    return status ? status : graph_link(graph, error);
}

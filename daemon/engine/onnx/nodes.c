/* The order of nodes, and the inlining of functions. */

#include <string.h>

#include "daemon/base/size.h"
#include "daemon/engine/graph/narrow_integers.h"
#include "daemon/engine/onnx/expand.h"
#include "daemon/engine/onnx/reader.h"
#include "proto/util/text.h"

enum {
    MAX_CALL_DEPTH = 64,
    BYTES_PER_NAME = 256,    /* about what a node, a value or a symbol takes */
    NAMES_PER_SUBGRAPH = 16, /* and its pool, in those terms */
};

/* A node on its way into the graph. */
struct pending_node {
    const Onnx__Node *proto;
    struct pending_node *consumer; /* the one below it on the stack of the search */
    struct names captures;
    size_t next_input; /* among its inputs, and then those */
    bool started;
    bool done;
};

static const char *node_name(const Onnx__Node *proto)
{
    const char *name = proto->name;

    for (size_t i = 0; !name[0] && i < proto->n_outputs; i++) {
        name = proto->outputs[i];
    }
    return name;
}

static opd_status prefix_error(const struct onnx_reader *reader, const Onnx__Node *proto)
{
    return error_prefix(reader->error, "%.200s \"%.200s\": ", proto->op, node_name(proto));
}

static opd_status read_constant(struct onnx_reader *reader, struct scope *scope,
                                const Onnx__Node *proto)
{
    if (proto->n_inputs != 0 || proto->n_outputs != 1) {
        opd_error_set(reader->error, OPD_INVALID_ARGUMENT, "expected no input and one output");
        return prefix_error(reader, proto);
    }
    struct value *value = scope_add_value(reader, scope, proto->outputs[0]);
    if (!value) {
        return FAIL_NO_MEMORY(reader->error);
    }
    scope_set(scope, proto->outputs[0], value);
    return attributes_read_constant(reader, scope, proto, value) ? prefix_error(reader, proto)
                                                                 : OPD_OK;
}

/* The number of outputs is part of what a variadic operator such as Split means. */
static size_t count_outputs(const Onnx__Node *proto, const opd_operator *table)
{
    size_t count = proto->n_outputs;

    while (table->max_outputs != OPD_VARIADIC && count > size_max(table->min_outputs, 1) &&
           !proto->outputs[count - 1][0]) {
        count--;
    }
    return count;
}

/* The names of the node's outputs pass to other values, so it ends up unused. */
static opd_status expand(struct onnx_reader *reader, struct scope *scope, const Onnx__Node *proto,
                         const struct node *node, const struct expander *expander)
{
    struct graph *graph = reader->graph;
    struct expansion expansion = {
        .node = node, .graph = graph, .registry = reader->registry, .error = reader->error};
    size_t first_new = graph->value_count;

    expander->expand(&expansion);
    for (size_t i = 0; !expansion.failed && i < node->base.output_count; i++) {
        struct value *output = expansion.outputs[i];

        if (!proto->outputs[i][0]) {
            continue;
        }
        if (!output) {
            expansion_fail(&expansion, OPD_UNSUPPORTED, "output %zu is not supported", i);
        } else if (output->id >= first_new) {
            output->base.name = node_out(node, i)->base.name;
        }
        scope_set(scope, proto->outputs[i], output);
    }
    if (expansion.failed) {
        return node_prefix_error(node, reader->error);
    }
    return scope_count_bytes(reader, scope, 2 * (graph->value_count - first_new) * BYTES_PER_NAME);
}

static opd_status read_operator(struct onnx_reader *reader, struct scope *scope,
                                const Onnx__Node *proto, const struct resolved_op *resolved)
{
    size_t output_count = count_outputs(proto, &resolved->declaration->table);
    const char *name = scope_full_name(reader, scope, node_name(proto));
    struct node *node = name ? graph_add_node(reader->graph, resolved->declaration, resolved->opset,
                                              name, proto->n_inputs, output_count)
                             : NULL;

    if (!node) {
        return FAIL_NO_MEMORY(reader->error);
    }
    for (size_t i = 0; i < proto->n_inputs; i++) {
        struct value *input;

        if (scope_find(reader, scope, proto->inputs[i], &input)) {
            return node_prefix_error(node, reader->error);
        }
        node->inputs[i] = input ? &input->base : NULL;
    }
    for (size_t i = 0; i < output_count; i++) {
        struct value *output = scope_add_value(reader, scope, proto->outputs[i]);

        if (!output) {
            return FAIL_NO_MEMORY(reader->error);
        }
        node_set_output(node, i, output);
        scope_set(scope, proto->outputs[i], output);
    }
    if (attributes_read(reader, scope, proto, node)) {
        return node_prefix_error(node, reader->error);
    }
    if (node_check(node, reader->error) ||
        narrow_set_output_type(reader->graph, node, reader->error)) {
        return reader->error->status;
    }
    if (resolved->expander) {
        return expand(reader, scope, proto, node, resolved->expander);
    }
    return node_flow_op(node) ? subgraphs_read(reader, scope, proto, node) : OPD_OK;
}

/* A plugin's Identity takes only tensors, so that of a sequence is just another name for it. */
static bool renames_container(struct scope *scope, const Onnx__Node *proto)
{
    bool identity = !plain_domain(proto->domain)[0] && strcmp(proto->op, "Identity") == 0 &&
                    proto->n_inputs == 1 && proto->n_outputs == 1;
    const struct symbol *input = identity ? scope_symbol(scope, proto->inputs[0]) : NULL;

    if (!input || !input->value || !input->value->may_be_container) {
        return false;
    }
    scope_set(scope, proto->outputs[0], input->value);
    return true;
}

static size_t count_names(Onnx__Node *const *nodes, size_t count)
{
    size_t names = 0;

    for (size_t i = 0; i < count; i++) {
        names += 1 + nodes[i]->n_outputs + nodes[i]->n_inputs / 16;
        for (size_t j = 0; j < nodes[i]->n_attributes; j++) {
            const Onnx__Graph *graph = nodes[i]->attributes[j]->graph;

            names += graph ? NAMES_PER_SUBGRAPH + graph->n_inputs + graph->n_initializers +
                                 graph->n_outputs + count_names(graph->nodes, graph->n_nodes)
                           : 0;
        }
    }
    return names;
}

static size_t function_bytes(const Onnx__Function *function)
{
    size_t names = 1 + function->n_inputs + function->n_outputs +
                   count_names(function->nodes, function->n_nodes);

    return size_add(onnx__function__get_packed_size(function),
                    size_multiply(names, BYTES_PER_NAME));
}

static opd_status read_body(struct onnx_reader *reader, struct scope *outer, struct scope *inner)
{
    const Onnx__Function *function = inner->function;
    const Onnx__Node *call = inner->call;

    for (size_t i = 0; i < function->n_inputs; i++) {
        struct value *input;

        if (scope_find(reader, outer, i < call->n_inputs ? call->inputs[i] : "", &input) ||
            scope_define(reader, inner, function->inputs[i], (struct symbol){.value = input})) {
            return prefix_error(reader, call);
        }
    }
    size_t first_inner_value = reader->graph->value_count;
    if (nodes_read(reader, inner, function->nodes, function->n_nodes)) {
        return reader->error->status;
    }
    for (size_t i = 0; i < call->n_outputs; i++) {
        struct value *output;

        if (scope_find(reader, inner, function->outputs[i], &output)) {
            return prefix_error(reader, call);
        }
        if (output && output->id >= first_inner_value && call->outputs[i][0]) {
            output->base.name = scope_full_name(reader, outer, call->outputs[i]);
            if (!output->base.name) {
                return FAIL_NO_MEMORY(reader->error);
            }
        }
        scope_set(outer, call->outputs[i], output);
    }
    return OPD_OK;
}

static opd_status read_call(struct onnx_reader *reader, struct scope *scope, const Onnx__Node *call,
                            struct function *function)
{
    const Onnx__Function *proto = function->proto;
    struct scope inner = {
        .caller = scope,
        .call = call,
        .function = proto,
        .prefix = scope_full_name(reader, scope, node_name(call)),
        .depth = scope->depth + 1,
    };

    if (!inner.prefix) {
        return FAIL_NO_MEMORY(reader->error);
    }
    if (function->active) {
        return OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT, "function \"%.200s\" calls itself",
                        proto->name);
    }
    if (inner.depth > MAX_CALL_DEPTH) {
        return OPD_FAIL(reader->error, OPD_TOO_LARGE,
                        "function \"%.200s\" is nested deeper than the limit of %d calls",
                        proto->name, MAX_CALL_DEPTH);
    }
    if (call->n_inputs > proto->n_inputs || call->n_outputs > proto->n_outputs) {
        opd_error_set(reader->error, OPD_INVALID_ARGUMENT,
                      "it has %zu inputs and %zu outputs; expected at most %zu and %zu",
                      call->n_inputs, call->n_outputs, proto->n_inputs, proto->n_outputs);
        return prefix_error(reader, call);
    }
    if (scope_count_bytes(reader, &inner, function_bytes(proto))) {
        return reader->error->status;
    }
    function->active = true;
    opd_status status = read_body(reader, scope, &inner);
    function->active = false;
    map_fini(&inner.symbols);
    return status;
}

static opd_status read_node(struct onnx_reader *reader, struct scope *scope,
                            const Onnx__Node *proto)
{
    struct resolved_op resolved = operators_resolve(reader, scope->function, proto);

    if (resolved.constant) {
        return read_constant(reader, scope, proto);
    }
    if (renames_container(scope, proto)) {
        return OPD_OK;
    }
    return resolved.function ? read_call(reader, scope, proto, resolved.function)
                             : read_operator(reader, scope, proto, &resolved);
}

/* Reads a node after all that it waits for: a depth-first search whose stack is in the entries. */
static opd_status read_in_order(struct onnx_reader *reader, struct scope *scope,
                                struct pending_node *entry)
{
    while (entry && !entry->done) {
        size_t inputs = entry->proto->n_inputs;
        size_t next = entry->next_input++;

        entry->started = true;
        if (next == inputs + entry->captures.count) {
            if (read_node(reader, scope, entry->proto)) {
                return reader->error->status;
            }
            entry->done = true;
            entry = entry->consumer;
            continue;
        }
        const char *name =
            next < inputs ? entry->proto->inputs[next] : entry->captures.items[next - inputs];
        const struct symbol *symbol = scope_symbol(scope, name);
        struct pending_node *producer = symbol ? symbol->producer : NULL;
        if (!producer || producer->done) {
            continue;
        }
        if (producer->started) {
            return OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT,
                            "the graph has a cycle: tensor \"%.200s\" depends on itself", name);
        }
        producer->consumer = entry;
        entry = producer;
    }
    return OPD_OK;
}

opd_status nodes_read(struct onnx_reader *reader, struct scope *scope, Onnx__Node *const *nodes,
                      size_t count)
{
    struct pending_node *entries = pool_allocate(&reader->pool, count, sizeof *entries);

    if (!entries) {
        return FAIL_NO_MEMORY(reader->error);
    }
    for (size_t i = 0; i < count; i++) {
        entries[i].proto = nodes[i];
        if (!subgraphs_list_captures(&reader->pool, nodes[i], &entries[i].captures)) {
            return FAIL_NO_MEMORY(reader->error);
        }
        for (size_t j = 0; j < nodes[i]->n_outputs; j++) {
            if (scope_define(reader, scope, nodes[i]->outputs[j],
                             (struct symbol){.producer = &entries[i]})) {
                return prefix_error(reader, nodes[i]);
            }
        }
    }
    for (size_t i = 0; i < count; i++) {
        if (read_in_order(reader, scope, &entries[i])) {
            return reader->error->status;
        }
    }
    return OPD_OK;
}

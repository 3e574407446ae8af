/* The branches and bodies of control flow, and the names that they capture from outside. */
#include <string.h>

#include "daemon/engine/onnx/reader.h"
#include "proto/util/text.h"

/* The names that one graph defines or has been found to capture. */
struct name_search {
    struct pool *pool;
    struct map seen;
    struct names *captured;
    bool out_of_memory;
};

/* Returns whether the name is new. */
static bool note_name(struct name_search *search, char *name)
{
    if (!name[0] || map_find(&search->seen, name, strlen(name))) {
        return false;
    }
    search->out_of_memory |= !map_put(&search->seen, name, strlen(name), name);
    return true;
}

static void note_uses(struct name_search *search, char *const *names, size_t count)
{
    struct names *captured = search->captured;

    for (size_t i = 0; i < count; i++) {
        if (note_name(search, names[i])) {
            search->out_of_memory |=
                !POOL_APPEND(search->pool, captured->items, captured->count, names[i]);
        }
    }
}

static bool list_captures(struct pool *pool, const Onnx__Graph *graph, struct names *captured)
{
    struct name_search search = {.pool = pool, .captured = captured};

    for (size_t i = 0; i < graph->n_inputs; i++) {
        (void)note_name(&search, graph->inputs[i]->name);
    }
    for (size_t i = 0; i < graph->n_initializers; i++) {
        (void)note_name(&search, graph->initializers[i]->name);
    }
    for (size_t i = 0; i < graph->n_nodes; i++) {
        for (size_t j = 0; j < graph->nodes[i]->n_outputs; j++) {
            (void)note_name(&search, graph->nodes[i]->outputs[j]);
        }
    }
    for (size_t i = 0; i < graph->n_nodes; i++) {
        struct names inner = {0};

        search.out_of_memory |= !subgraphs_list_captures(pool, graph->nodes[i], &inner);
        note_uses(&search, graph->nodes[i]->inputs, graph->nodes[i]->n_inputs);
        note_uses(&search, inner.items, inner.count);
    }
    for (size_t i = 0; i < graph->n_outputs; i++) {
        note_uses(&search, &graph->outputs[i]->name, 1);
    }
    map_fini(&search.seen);
    return !search.out_of_memory;
}

bool subgraphs_list_captures(struct pool *pool, const Onnx__Node *node, struct names *captured)
{
    bool fine = true;

    for (size_t i = 0; fine && i < node->n_attributes; i++) {
        fine = !node->attributes[i]->graph ||
               list_captures(pool, node->attributes[i]->graph, captured);
    }
    return fine;
}

static opd_tensor declared_tensor(const Onnx__Port *port)
{
    const Onnx__TensorType *type = port->type ? port->type->tensor : NULL;
    const Onnx__Shape *shape = type ? type->shape : NULL;
    opd_tensor tensor = {0};
    opd_error ignored;

    if (type) {
        (void)tensor_dtype(type->type, "", "", &tensor.dtype, &ignored);
    }
    tensor.rank = shape && shape->n_axes < OPD_MAX_RANK ? (int)shape->n_axes : 0;
    for (int axis = 0; axis < tensor.rank; axis++) {
        tensor.shape[axis] = shape->axes[axis]->size > 0 ? shape->axes[axis]->size : 0;
    }
    return tensor;
}

/* `outer` is what it stands for, as far as that is known before the model runs. */
static opd_status add_input(struct onnx_reader *reader, struct scope *scope, const char *name,
                            const struct value *outer)
{
    struct value *value = scope_add_value(reader, scope, name);

    if (!value || !graph_add_input(reader->graph, value)) {
        return FAIL_NO_MEMORY(reader->error);
    }
    value->may_be_container = outer && outer->may_be_container;
    return scope_define(reader, scope, name, (struct symbol){.value = value});
}

static opd_status read_parameters(struct onnx_reader *reader, struct scope *scope,
                                  const Onnx__Graph *proto, const struct node *node,
                                  struct subgraph *subgraph)
{
    subgraph->declared_parameters =
        pool_allocate(&subgraph->graph.pool, proto->n_inputs, sizeof(opd_tensor));
    if (!subgraph->declared_parameters) {
        return FAIL_NO_MEMORY(reader->error);
    }
    for (size_t i = 0; i < proto->n_inputs; i++) {
        const struct symbol *known = scope_symbol(scope, proto->inputs[i]->name);
        size_t index = subgraph->parameter_count;
        bool carried = node_flow_op(node) == FLOW_LOOP;

        if (known && known->initializer) {
            continue;
        }
        subgraph->declared_parameters[subgraph->parameter_count++] =
            declared_tensor(proto->inputs[i]);
        if (add_input(reader, scope, proto->inputs[i]->name,
                      carried ? node_in(node, index) : NULL)) {
            return reader->error->status;
        }
    }
    return OPD_OK;
}

static opd_status read_outputs(struct onnx_reader *reader, struct scope *scope,
                               const Onnx__Graph *proto, struct subgraph *subgraph)
{
    subgraph->declared_outputs =
        pool_allocate(&subgraph->graph.pool, proto->n_outputs, sizeof(opd_tensor));
    if (!subgraph->declared_outputs) {
        return FAIL_NO_MEMORY(reader->error);
    }
    for (size_t i = 0; i < proto->n_outputs; i++) {
        struct value *value;

        if (scope_find(reader, scope, proto->outputs[i]->name, &value)) {
            return reader->error->status;
        }
        if (!value) {
            return OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT, "output %zu has no value", i);
        }
        if (!graph_add_output(&subgraph->graph, value)) {
            return FAIL_NO_MEMORY(reader->error);
        }
        subgraph->declared_outputs[i] = declared_tensor(proto->outputs[i]);
    }
    return OPD_OK;
}

/* The names that it captures, and their values outside. */
struct captures {
    struct names names;
    struct value **values;
};

static opd_status find_captures(struct onnx_reader *reader, struct scope *scope,
                                const Onnx__Graph *proto, struct captures *captures)
{
    if (!list_captures(&reader->pool, proto, &captures->names) ||
        !(captures->values =
              pool_allocate(&reader->pool, captures->names.count, sizeof *captures->values))) {
        return FAIL_NO_MEMORY(reader->error);
    }
    for (size_t i = 0; i < captures->names.count; i++) {
        if (scope_find(reader, scope, captures->names.items[i], &captures->values[i])) {
            return reader->error->status;
        }
    }
    return OPD_OK;
}

static opd_status read_contents(struct onnx_reader *reader, struct scope *scope,
                                const Onnx__Graph *proto, const struct captures *captures,
                                struct node *node, struct subgraph *subgraph)
{
    opd_status status = scope_define_initializers(reader, scope, proto);

    status = status ? status : read_parameters(reader, scope, proto, node, subgraph);
    for (size_t i = 0; !status && i < captures->names.count; i++) {
        const char *name = captures->names.items[i];

        /* An input that a function's caller left out stays absent. */
        if (captures->values[i]) {
            node->inputs[node->base.input_count++] = &captures->values[i]->base;
            status = add_input(reader, scope, name, captures->values[i]);
        } else {
            status = scope_define(reader, scope, name, (struct symbol){0});
        }
    }
    status = status ? status : nodes_read(reader, scope, proto->nodes, proto->n_nodes);
    status = status ? status : read_outputs(reader, scope, proto, subgraph);
    return status ? status : graph_link(&subgraph->graph, reader->error);
}

static opd_status read_subgraph(struct onnx_reader *reader, struct scope *outer,
                                const Onnx__Graph *proto, struct node *node,
                                struct subgraph *subgraph)
{
    struct graph *owner = reader->graph;
    struct scope scope = *outer;
    struct captures captures = {0};

    if (find_captures(reader, outer, proto, &captures)) {
        return reader->error->status;
    }
    const opd_value **inputs =
        pool_allocate(&owner->pool, node->base.input_count + captures.names.count, sizeof *inputs);
    if (!inputs) {
        return FAIL_NO_MEMORY(reader->error);
    }
    memcpy(inputs, node->inputs, node->base.input_count * sizeof *inputs);
    node->base.inputs = node->inputs = inputs;
    subgraph->first_capture = node->base.input_count;
    subgraph->next = owner->subgraphs;
    owner->subgraphs = subgraph;

    scope.symbols = (struct map){0};
    reader->graph = &subgraph->graph;
    reader->subgraph_depth++;
    opd_status status = read_contents(reader, &scope, proto, &captures, node, subgraph);
    reader->subgraph_depth--;
    reader->graph = owner;
    map_fini(&scope.symbols);
    return status;
}

static const Onnx__Graph *find_graph(const Onnx__Node *proto, const char *name)
{
    for (size_t i = 0; i < proto->n_attributes; i++) {
        if (strcmp(proto->attributes[i]->name, name) == 0) {
            return proto->attributes[i]->graph;
        }
    }
    return NULL;
}

opd_status subgraphs_read(struct onnx_reader *reader, struct scope *scope, const Onnx__Node *proto,
                          struct node *node)
{
    const char *const *names = flow_subgraph_names(node->declaration);
    opd_error *error = reader->error;

    while (names[node->subgraph_count]) {
        node->subgraph_count++;
    }
    node->subgraphs =
        pool_allocate(&reader->graph->pool, node->subgraph_count, sizeof *node->subgraphs);
    if (!node->subgraphs) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < node->subgraph_count; i++) {
        const Onnx__Graph *graph = find_graph(proto, names[i]);

        if (reader->subgraph_depth == MAX_SUBGRAPH_DEPTH) {
            opd_error_set(error, OPD_TOO_LARGE, "subgraphs are nested deeper than the limit of %d",
                          MAX_SUBGRAPH_DEPTH);
            return node_prefix_error(node, error);
        }
        if (!graph) {
            opd_error_set(error, OPD_INVALID_ARGUMENT, "attribute \"%s\" is required, as a graph",
                          names[i]);
            return node_prefix_error(node, error);
        }
        /* Only the outermost node is named, lest the message lose its end. */
        if (read_subgraph(reader, scope, graph, node, &node->subgraphs[i])) {
            return reader->subgraph_depth ? error->status : node_prefix_error(node, error);
        }
    }
    return flow_check(node, error);
}

#include "daemon/engine/graph/graph.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/engine/graph/layout.h"
#include "proto/util/text.h"

static void drop_constant(struct value *value)
{
    if (value->pinned) {
        constant_unpin(value->constant);
    }
    constant_release(value->constant);
    value->constant = NULL;
    value->pinned = false;
    value->base.data = NULL;
    value->base.quantization = NULL;
    value->base.flags &= ~(uint32_t)OPD_VALUE_CONSTANT;
}

void graph_fini(struct graph *graph)
{
    for (size_t i = 0; i < graph->value_count; i++) {
        drop_constant(graph->values[i]);
    }
    for (struct subgraph *subgraph = graph->subgraphs; subgraph; subgraph = subgraph->next) {
        graph_fini(&subgraph->graph);
    }
    pool_fini(&graph->pool);
    *graph = (struct graph){0};
}

struct value *graph_add_value(struct graph *graph, const char *name)
{
    struct value *value = pool_allocate(&graph->pool, 1, sizeof *value);

    if (!value || !POOL_APPEND(&graph->pool, graph->values, graph->value_count, value)) {
        return NULL;
    }
    value->base.name = name;
    value->id = graph->value_count - 1;
    return value;
}

bool graph_add_input(struct graph *graph, struct value *value)
{
    return POOL_APPEND(&graph->pool, graph->inputs, graph->input_count, value);
}

bool graph_add_output(struct graph *graph, struct value *value)
{
    return POOL_APPEND(&graph->pool, graph->outputs, graph->output_count, value);
}

struct node *graph_add_node(struct graph *graph, const struct declaration *declaration,
                            int32_t opset, const char *name, size_t input_count,
                            size_t output_count)
{
    struct node *node = pool_allocate(&graph->pool, 1, sizeof *node);
    const opd_value **inputs = pool_allocate(&graph->pool, input_count, sizeof *inputs);
    const opd_value **outputs = pool_allocate(&graph->pool, output_count, sizeof *outputs);

    if (!node || !inputs || !outputs) {
        return NULL;
    }
    node->base = (opd_node){
        .name = name,
        .domain = declaration->table.domain,
        .op = declaration->table.name,
        .opset = opset,
        .declaration = &declaration->table,
        .inputs = inputs,
        .input_count = input_count,
        .outputs = outputs,
        .output_count = output_count,
    };
    node->declaration = declaration;
    node->inputs = inputs;
    node->index = node->origin = graph->node_count;
    return POOL_APPEND(&graph->pool, graph->nodes, graph->node_count, node) ? node : NULL;
}

struct node *graph_copy_node(struct graph *graph, const struct node *original)
{
    const opd_node *base = &original->base;
    struct node *node = graph_add_node(graph, original->declaration, base->opset, base->name,
                                       base->input_count, base->output_count);

    if (node) {
        memcpy(node->inputs, base->inputs, base->input_count * sizeof *base->inputs);
        node->base.attributes = base->attributes;
        node->base.attribute_count = base->attribute_count;
        node->origin = original->origin;
        node->subgraphs = original->subgraphs;
        node->subgraph_count = original->subgraph_count;
    }
    return node;
}

void node_set_output(struct node *node, size_t index, struct value *value)
{
    ((const opd_value **)node->base.outputs)[index] = &value->base;
    value->base.producer = &node->base;
}

opd_status node_prefix_error(const struct node *node, opd_error *error)
{
    if (!node->base.name[0]) {
        return error_prefix(error, "%s: ", node->base.op);
    }
    return error_prefix(error, "%s \"%.200s\": ", node->base.op, node->base.name);
}

static void mark_used(bool *used, const struct value *value)
{
    if (value) {
        used[value->id] = true;
    }
}

static void remove_dead_nodes(struct graph *graph, bool *used)
{
    size_t kept = 0;

    for (size_t i = 0; i < graph->output_count; i++) {
        mark_used(used, graph->outputs[i]);
    }
    for (size_t i = graph->node_count; i-- > 0;) {
        const struct node *node = graph->nodes[i];
        bool alive = false;

        for (size_t j = 0; j < node->base.output_count; j++) {
            const struct value *output = node_out(node, j);

            alive |= used[output->id] && output->base.producer == &node->base;
        }
        for (size_t j = 0; alive && j < node->base.input_count; j++) {
            mark_used(used, node_in(node, j));
        }
        for (size_t j = 0; alive && j < node->base.attribute_count; j++) {
            const opd_attribute *attribute = node->base.attributes[j];
            const struct value *tensor =
                attribute->type == OPD_ATTRIBUTE_TENSOR ? value_of(attribute->tensor) : NULL;

            /* In a copy of a graph, attributes still belong to the original. */
            if (tensor && tensor->id < graph->value_count && graph->values[tensor->id] == tensor) {
                mark_used(used, tensor);
            }
        }
        graph->nodes[i] = alive ? graph->nodes[i] : NULL;
    }
    for (size_t i = 0; i < graph->node_count; i++) {
        if (graph->nodes[i]) {
            graph->nodes[i]->index = kept;
            graph->nodes[kept++] = graph->nodes[i];
        }
    }
    graph->node_count = kept;
}

static bool list_consumers(struct graph *graph)
{
    size_t uses = 0;

    for (size_t i = 0; i < graph->node_count; i++) {
        for (size_t j = 0; j < graph->nodes[i]->base.input_count; j++) {
            struct value *input = node_in(graph->nodes[i], j);

            if (input) {
                input->base.consumer_count++;
                uses++;
            }
        }
    }
    const opd_node **next = pool_allocate(&graph->pool, uses, sizeof *next);
    if (!next) {
        return false;
    }
    for (size_t i = 0; i < graph->value_count; i++) {
        opd_value *value = &graph->values[i]->base;

        value->consumers = next;
        next += value->consumer_count;
        value->consumer_count = 0;
    }
    for (size_t i = 0; i < graph->node_count; i++) {
        for (size_t j = 0; j < graph->nodes[i]->base.input_count; j++) {
            struct value *input = node_in(graph->nodes[i], j);

            if (input) {
                ((const opd_node **)input->base.consumers)[input->base.consumer_count++] =
                    &graph->nodes[i]->base;
            }
        }
    }
    return true;
}

opd_status graph_link(struct graph *graph, opd_error *error)
{
    bool *used = calloc(graph->value_count + 1, sizeof *used);

    if (!used) {
        return FAIL_NO_MEMORY(error);
    }
    remove_dead_nodes(graph, used);
    for (size_t i = 0; i < graph->value_count; i++) {
        struct value *value = graph->values[i];

        value->base.consumer_count = 0;
        value->base.flags &= ~(uint32_t)OPD_VALUE_OUTPUT;
        if (!used[i]) {
            drop_constant(value);
        }
    }
    free(used);
    for (size_t i = 0; i < graph->output_count; i++) {
        graph->outputs[i]->base.flags |= OPD_VALUE_OUTPUT;
    }
    return list_consumers(graph) ? OPD_OK : FAIL_NO_MEMORY(error);
}

opd_status value_set_shape(struct value *value, opd_dtype dtype, int rank, const int64_t *shape,
                           opd_error *error)
{
    int64_t bytes = (int64_t)opd_dtype_size(dtype);

    if (bytes == 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "tensor \"%.200s\" has a dtype that opd lacks",
                        value->base.name);
    }
    if (rank < 0 || rank > OPD_MAX_RANK) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "tensor \"%.200s\" has rank %d; the limit is %d",
                        value->base.name, rank, OPD_MAX_RANK);
    }
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "tensor \"%.200s\" has the shape %s, with a negative size",
                            value->base.name, list_text(rank, shape).text);
        }
        if (__builtin_mul_overflow(bytes, shape[axis] ? shape[axis] : 1, &bytes) ||
            bytes >= VALUE_MAX_BYTES) {
            return OPD_FAIL(error, OPD_TOO_LARGE,
                            "tensor \"%.200s\" of shape %s passes the limit of 2^48 bytes",
                            value->base.name, list_text(rank, shape).text);
        }
    }
    value->base.dtype = dtype;
    value->base.rank = rank;
    for (int axis = 0; axis < OPD_MAX_RANK; axis++) {
        value->base.shape[axis] = axis < rank ? shape[axis] : 0;
    }
    return OPD_OK;
}

opd_status value_hold_data(struct value *value, opd_error *error)
{
    if (value->pinned) {
        return OPD_OK;
    }
    opd_status status = constant_pin(value->constant, error);
    if (status) {
        return status;
    }
    value->pinned = true;
    value->base.data = value->constant->data;
    return OPD_OK;
}

opd_status value_set_constant(struct value *value, struct constant *constant, opd_error *error)
{
    if (!constant) {
        return FAIL_NO_MEMORY(error);
    }
    drop_constant(value);
    value->constant = constant;
    value->base.flags |= OPD_VALUE_CONSTANT;
    value->base.producer = NULL;
    value->base.quantization = constant->quantization.count ? &constant->quantization : NULL;
    if (opd_shape_count(value->base.rank, value->base.shape) > OPD_SMALL_CONSTANT) {
        return OPD_OK;
    }
    return value_hold_data(value, error);
}

struct value *graph_add_constant(struct graph *graph, const char *name, opd_dtype dtype, int rank,
                                 const int64_t *shape, opd_error *error)
{
    struct value *value = graph_add_value(graph, name);
    opd_status status =
        value ? value_set_shape(value, dtype, rank, shape, error) : FAIL_NO_MEMORY(error);

    return status || value_set_constant(value, constant_new(value_bytes(value)), error) ? NULL
                                                                                        : value;
}

size_t value_bytes(const struct value *value)
{
    return (size_t)opd_shape_count(value->base.rank, value->base.shape) *
           opd_dtype_size(value->base.dtype);
}

opd_tensor value_tensor(const struct value *value, void *data)
{
    opd_tensor tensor = {.data = data, .dtype = value->base.dtype, .rank = value->base.rank};

    memcpy(tensor.shape, value->base.shape, (size_t)tensor.rank * sizeof *tensor.shape);
    order_strides(order_contiguous(tensor.rank), tensor.rank, tensor.shape, tensor.strides);
    return tensor;
}

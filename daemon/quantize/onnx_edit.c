#include "daemon/quantize/onnx_edit.h"

#include <string.h>

#include "daemon/base/size.h"

enum {
    ATTRIBUTE_INT = 2,
    ATTRIBUTE_STRING = 3,
};

static bool add_names(void *names, Onnx__Graph *graph)
{
    bool added = true;

    for (size_t i = 0; i < graph->n_inputs; i++) {
        added &= names_add(names, graph->inputs[i]->name);
    }
    for (size_t i = 0; i < graph->n_initializers; i++) {
        added &= names_add(names, graph->initializers[i]->name);
    }
    for (size_t i = 0; i < graph->n_nodes; i++) {
        added &= names_add(names, graph->nodes[i]->name);
        for (size_t j = 0; j < graph->nodes[i]->n_outputs; j++) {
            added &= names_add(names, graph->nodes[i]->outputs[j]);
        }
    }
    return added;
}

void edit_init(struct onnx_edit *edit, struct pool *pool, Onnx__Graph *main_graph)
{
    *edit = (struct onnx_edit){.pool = pool};
    edit->failed = !visit_graphs(main_graph, add_names, &edit->names);
}

bool edit_fini(struct onnx_edit *edit)
{
    map_fini(&edit->names);
    return !edit->failed;
}

/* A copy with room for `total` items, or NULL once anything has failed. */
static void *copy_items(struct onnx_edit *edit, const void *items, size_t count, size_t total,
                        size_t size)
{
    void *copy = edit->failed ? NULL : pool_allocate(edit->pool, total, size);

    edit->failed = !copy;
    return copy && count > 0 ? memcpy(copy, items, count * size) : copy;
}

#define COPY(edit, items, count, total) copy_items(edit, items, count, total, sizeof *(items))

void edit_apply(struct onnx_edit *edit, Onnx__Graph *graph)
{
    const Onnx__Graph *made = &edit->made;
    Onnx__Tensor **initializers = COPY(edit, graph->initializers, graph->n_initializers,
                                       graph->n_initializers + made->n_initializers);
    Onnx__Port **inputs = COPY(edit, graph->inputs, graph->n_inputs, graph->n_inputs);

    if (!edit->failed) {
        for (size_t i = 0; i < made->n_initializers; i++) {
            initializers[graph->n_initializers++] = made->initializers[i];
        }
        graph->initializers = initializers;
        graph->inputs = inputs;
        graph->nodes = made->nodes;
        graph->n_nodes = made->n_nodes;
    }
    edit->made = (Onnx__Graph){0};
}

char *edit_name(struct onnx_edit *edit, const char *base, const char *suffix)
{
    size_t size = edit->failed ? 0 : strlen(base) + strlen(suffix) + 24;
    char *name = copy_items(edit, NULL, 0, size, 1);

    if (!name) {
        return NULL;
    }
    (void)snprintf(name, size, "%s_%s", base, suffix);
    for (size_t number = 2; names_have(&edit->names, name); number++) {
        (void)snprintf(name, size, "%s_%s_%zu", base, suffix, number);
    }
    edit->failed = !names_add(&edit->names, name);
    return name;
}

char *edit_add_tensor(struct onnx_edit *edit, char *name, enum onnx_type type, int rank,
                      const int64_t *shape, const void *data)
{
    size_t size = type == ONNX_INT64 ? sizeof(int64_t) : type == ONNX_FLOAT ? sizeof(float) : 1;
    Onnx__Tensor fields = ONNX__TENSOR__INIT;

    fields.name = name;
    fields.has_type = fields.has_raw_data = true;
    fields.type = (int32_t)type;
    fields.n_dims = (size_t)rank;
    fields.dims = COPY(edit, shape, fields.n_dims, fields.n_dims);
    fields.raw_data.len = size * (size_t)opd_shape_count(rank, shape);
    fields.raw_data.data = (uint8_t *)data;

    Onnx__Tensor *tensor = COPY(edit, &fields, 1, 1);
    edit->failed = !tensor || !POOL_APPEND(edit->pool, edit->made.initializers,
                                           edit->made.n_initializers, tensor);
    return name;
}

Onnx__Node *edit_copy_node(struct onnx_edit *edit, const Onnx__Node *original)
{
    Onnx__Node fields = *original;

    fields.inputs = COPY(edit, fields.inputs, fields.n_inputs, fields.n_inputs);
    fields.outputs = COPY(edit, fields.outputs, fields.n_outputs, fields.n_outputs);
    fields.attributes = COPY(edit, fields.attributes, fields.n_attributes, fields.n_attributes);

    Onnx__Node *node = COPY(edit, &fields, 1, 1);
    edit->failed = !node || !POOL_APPEND(edit->pool, edit->made.nodes, edit->made.n_nodes, node);
    return node;
}

Onnx__Node *edit_add_node(struct onnx_edit *edit, const char *op, char *input, char *output)
{
    Onnx__Node fields = ONNX__NODE__INIT;

    fields.op = (char *)op;
    fields.name = output;
    fields.inputs = &input;
    fields.outputs = &output;
    fields.n_inputs = fields.n_outputs = 1;
    return edit_copy_node(edit, &fields);
}

void edit_set_input(struct onnx_edit *edit, Onnx__Node *node, size_t index, char *name)
{
    char **inputs =
        node ? COPY(edit, node->inputs, node->n_inputs, size_max(node->n_inputs, index + 1)) : NULL;

    if (inputs) {
        while (node->n_inputs <= index) {
            inputs[node->n_inputs++] = "";
        }
        inputs[index] = name;
        node->inputs = inputs;
    }
}

static void add_attribute(struct onnx_edit *edit, Onnx__Node *node, Onnx__Attribute fields)
{
    fields.has_type = true;

    Onnx__Attribute *attribute = COPY(edit, &fields, 1, 1);
    Onnx__Attribute **all =
        node ? COPY(edit, node->attributes, node->n_attributes, node->n_attributes + 1) : NULL;
    if (all) {
        all[node->n_attributes++] = attribute;
        node->attributes = all;
    }
}

void edit_add_int(struct onnx_edit *edit, Onnx__Node *node, const char *name, int64_t value)
{
    Onnx__Attribute fields = ONNX__ATTRIBUTE__INIT;

    fields.name = (char *)name;
    fields.type = ATTRIBUTE_INT;
    fields.has_one_int = true;
    fields.one_int = value;
    add_attribute(edit, node, fields);
}

void edit_add_string(struct onnx_edit *edit, Onnx__Node *node, const char *name, const char *value)
{
    Onnx__Attribute fields = ONNX__ATTRIBUTE__INIT;

    fields.name = (char *)name;
    fields.type = ATTRIBUTE_STRING;
    fields.one_string = (char *)value;
    add_attribute(edit, node, fields);
}

const Onnx__Attribute *edit_take_attribute(Onnx__Node *node, const char *name)
{
    for (size_t i = 0; node && i < node->n_attributes; i++) {
        const Onnx__Attribute *attribute = node->attributes[i];

        if (strcmp(attribute->name, name) == 0) {
            node->attributes[i] = node->attributes[--node->n_attributes];
            return attribute;
        }
    }
    return NULL;
}

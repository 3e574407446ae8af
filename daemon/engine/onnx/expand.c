#include "daemon/engine/onnx/expand.h"

#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"

static const struct expander *const tables[] = {
    onnxruntime_expanders,
    quantized_expanders,
    random_expanders,
};

const struct expander *expander_find(const char *domain, const char *op)
{
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        for (const struct expander *expander = tables[i]; expander->expand; expander++) {
            const opd_operator *table = &expander->declaration.table;

            if (strcmp(table->name, op) == 0 && strcmp(table->domain, domain) == 0) {
                return expander;
            }
        }
    }
    return NULL;
}

void expansion_fail(struct expansion *expansion, opd_status status, const char *format, ...)
{
    opd_error *error = expansion->error;
    va_list arguments;

    if (expansion->failed) {
        return;
    }
    expansion->failed = true;
    error->status = status;
    va_start(arguments, format);
    (void)vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

static const opd_attribute *copy_attribute(struct pool *pool, const opd_attribute *attribute)
{
    bool floats = attribute->type == OPD_ATTRIBUTE_FLOAT || attribute->type == OPD_ATTRIBUTE_FLOATS;
    bool ints = attribute->type == OPD_ATTRIBUTE_INT || attribute->type == OPD_ATTRIBUTE_INTS;
    size_t size = floats ? sizeof(float) : ints ? sizeof(int64_t) : sizeof(char *);
    opd_attribute copy = *attribute;

    copy.ints = pool_copy(pool, attribute->ints, attribute->count, size);
    return copy.ints ? pool_copy(pool, &copy, 1, sizeof copy) : NULL;
}

static bool set_attributes(struct expansion *expansion, struct new_node spec, struct node *node)
{
    const opd_node *original = &expansion->node->base;
    struct pool *pool = &expansion->graph->pool;
    size_t given = 0;

    while (spec.attributes && spec.attributes[given].name) {
        given++;
    }
    const opd_attribute **list =
        pool_allocate(pool, given + original->attribute_count, sizeof *list);

    for (size_t i = 0; list && i < given; i++) {
        list[i] = copy_attribute(pool, &spec.attributes[i]);
        if (!list[i]) {
            return false;
        }
    }
    node->base.attributes = list;
    node->base.attribute_count = given;
    for (size_t i = 0; list && spec.inherits && i < original->attribute_count; i++) {
        const char *name = original->attributes[i]->name;

        if (declaration_rule(node->declaration, name) && !node_find_attribute(node, name)) {
            list[node->base.attribute_count++] = original->attributes[i];
        }
    }
    return list != NULL;
}

static opd_status add_node(struct expansion *expansion, struct new_node spec,
                           struct value *const *inputs, size_t count, struct value **output)
{
    const struct declaration *declaration =
        registry_find(expansion->registry, "", spec.op, EXPANSION_OPSET);
    const char *name = expansion->node->base.name;

    if (!declaration) {
        return OPD_FAIL(expansion->error, OPD_UNSUPPORTED,
                        "it needs the operator %.200s, which no plugin has", spec.op);
    }
    struct node *node = graph_add_node(expansion->graph, declaration, EXPANSION_OPSET, name, count,
                                       1 + spec.more_outputs);
    if (!node || !set_attributes(expansion, spec, node)) {
        return FAIL_NO_MEMORY(expansion->error);
    }
    for (size_t i = 0; i < count; i++) {
        node->inputs[i] = inputs[i] ? &inputs[i]->base : NULL;
    }
    for (size_t i = 0; i <= spec.more_outputs; i++) {
        struct value *value = graph_add_value(expansion->graph, name);

        if (!value) {
            return FAIL_NO_MEMORY(expansion->error);
        }
        node_set_output(node, i, value);
    }
    *output = node_out(node, 0);
    return node_check(node, expansion->error);
}

struct value *expansion_add(struct expansion *expansion, struct new_node spec,
                            struct value *const *inputs, size_t count)
{
    struct value *output = NULL;

    expansion->failed = expansion->failed || add_node(expansion, spec, inputs, count, &output);
    return expansion->failed ? NULL : output;
}

struct value *expansion_sibling(const struct value *value, size_t index)
{
    return value ? node_out(node_of(value->base.producer), index) : NULL;
}

struct value *expansion_constant(struct expansion *expansion, opd_dtype dtype, int rank,
                                 const int64_t *shape, const void *data)
{
    struct value *value = expansion->failed
                              ? NULL
                              : graph_add_constant(expansion->graph, expansion->node->base.name,
                                                   dtype, rank, shape, expansion->error);

    expansion->failed = !value;
    if (value && value_bytes(value) > 0) {
        memcpy(value->constant->data, data, value_bytes(value));
    }
    return value;
}

struct value *expansion_ints(struct expansion *expansion, const int64_t *items, size_t count)
{
    return expansion_constant(expansion, OPD_INT64, 1, &(int64_t){(int64_t)count}, items);
}

struct value *expansion_scalar(struct expansion *expansion, float number, struct value *like)
{
    struct value *scalar = expansion_constant(expansion, OPD_FLOAT32, 0, NULL, &number);

    return EMIT(expansion, "CastLike", scalar, like);
}

int64_t expansion_int(const struct expansion *expansion, const char *name, int64_t fallback)
{
    const opd_attribute *attribute = node_find_attribute(expansion->node, name);

    return attribute ? attribute->ints[0] : fallback;
}

float expansion_float(const struct expansion *expansion, const char *name, float fallback)
{
    const opd_attribute *attribute = node_find_attribute(expansion->node, name);

    return attribute ? attribute->floats[0] : fallback;
}

const char *expansion_string(const struct expansion *expansion, const char *name,
                             const char *fallback)
{
    const opd_attribute *attribute = node_find_attribute(expansion->node, name);

    return attribute ? attribute->strings[0] : fallback;
}

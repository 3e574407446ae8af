/* Reads the attributes of a node, and the value of a Constant node. */
#include <string.h>

#include "daemon/engine/onnx/reader.h"

static const Onnx__Attribute *find(Onnx__Attribute *const *attributes, size_t count,
                                   const char *name)
{
    for (size_t i = 0; i < count; i++) {
        if (strcmp(attributes[i]->name, name) == 0) {
            return attributes[i];
        }
    }
    return NULL;
}

/* Follows a reference to an attribute of the function's caller. NULL: nobody sets it. */
static const Onnx__Attribute *resolve(const struct scope *scope, const Onnx__Attribute *attribute)
{
    if (!attribute || !attribute->reference[0]) {
        return attribute;
    }
    if (!scope->function) {
        return NULL;
    }
    const char *name = attribute->reference;
    const Onnx__Attribute *given =
        resolve(scope->caller, find(scope->call->attributes, scope->call->n_attributes, name));
    return given ? given : find(scope->function->defaults, scope->function->n_defaults, name);
}

/* 0 if nothing in it tells. */
static opd_attribute_type type_by_content(const Onnx__Attribute *proto)
{
    return proto->has_one_float   ? OPD_ATTRIBUTE_FLOAT
           : proto->has_one_int   ? OPD_ATTRIBUTE_INT
           : proto->one_string[0] ? OPD_ATTRIBUTE_STRING
           : proto->tensor        ? OPD_ATTRIBUTE_TENSOR
           : proto->n_floats      ? OPD_ATTRIBUTE_FLOATS
           : proto->n_ints        ? OPD_ATTRIBUTE_INTS
           : proto->n_strings     ? OPD_ATTRIBUTE_STRINGS
                                  : 0;
}

static bool is_list(opd_attribute_type type)
{
    return type == OPD_ATTRIBUTE_INTS || type == OPD_ATTRIBUTE_FLOATS ||
           type == OPD_ATTRIBUTE_STRINGS;
}

/* 0 for a type that opd lacks. The first files had no types, and writers guess an empty list's. */
static opd_attribute_type choose_type(const Onnx__Attribute *proto, opd_attribute_type expected)
{
    static const opd_attribute_type types[] = {
        [1] = OPD_ATTRIBUTE_FLOAT,   [2] = OPD_ATTRIBUTE_INT,    [3] = OPD_ATTRIBUTE_STRING,
        [4] = OPD_ATTRIBUTE_TENSOR,  [6] = OPD_ATTRIBUTE_FLOATS, [7] = OPD_ATTRIBUTE_INTS,
        [8] = OPD_ATTRIBUTE_STRINGS,
    };
    opd_attribute_type content = type_by_content(proto);

    if (proto->type == 0) {
        return content ? content : expected;
    }
    opd_attribute_type type = proto->type > 0 && proto->type <= 8 ? types[proto->type] : 0;
    return !content && is_list(type) && is_list(expected) ? expected : type;
}

static const char *const *copy_strings(struct pool *pool, char *const *strings, size_t count)
{
    const char **copy = pool_allocate(pool, count, sizeof *copy);

    for (size_t i = 0; copy && i < count; i++) {
        copy[i] = pool_string(pool, strings[i]);
        if (!copy[i]) {
            return NULL;
        }
    }
    return copy;
}

static opd_status read_tensor(struct onnx_reader *reader, const struct scope *scope,
                              const Onnx__Attribute *proto, struct value *value)
{
    if (!proto->tensor) {
        return OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT, "attribute \"%.200s\" has no tensor",
                        proto->name);
    }
    if (tensor_read(reader, proto->tensor, value)) {
        return reader->error->status;
    }
    return scope_count_bytes(reader, scope, value->constant->data ? value_bytes(value) : 0);
}

/* Copies the items, and sets `count`. False when memory is short. */
static bool copy_items(struct pool *pool, const Onnx__Attribute *proto, opd_attribute *attribute)
{
    bool list = is_list(attribute->type);

    switch (attribute->type) {
    case OPD_ATTRIBUTE_INT:
    case OPD_ATTRIBUTE_INTS:
        attribute->count = list ? proto->n_ints : 1;
        attribute->ints = pool_copy(pool, list ? proto->ints : &proto->one_int, attribute->count,
                                    sizeof(int64_t));
        return attribute->ints != NULL;
    case OPD_ATTRIBUTE_FLOAT:
    case OPD_ATTRIBUTE_FLOATS:
        attribute->count = list ? proto->n_floats : 1;
        attribute->floats = pool_copy(pool, list ? proto->floats : &proto->one_float,
                                      attribute->count, sizeof(float));
        return attribute->floats != NULL;
    default:
        attribute->count = list ? proto->n_strings : 1;
        attribute->strings =
            copy_strings(pool, list ? proto->strings : &proto->one_string, attribute->count);
        return attribute->strings != NULL;
    }
}

static opd_status spend_on(struct onnx_reader *reader, const struct scope *scope,
                           const Onnx__Attribute *proto)
{
    /* A number takes at least two bytes there, and at most eight here. */
    size_t packed = scope->function ? onnx__attribute__get_packed_size(proto) : 0;

    return scope_count_bytes(reader, scope, sizeof(opd_attribute) + 4 * packed);
}

static opd_status read_attribute(struct onnx_reader *reader, const struct scope *scope,
                                 const Onnx__Attribute *proto, const opd_attribute_rule *rule,
                                 opd_attribute *attribute)
{
    attribute->name = rule->name;
    attribute->type = choose_type(proto, rule->type);
    if (!attribute->type) {
        return OPD_FAIL(reader->error, OPD_UNSUPPORTED,
                        "attribute \"%s\" has a type that opd lacks; expected %s", rule->name,
                        attribute_type_name(rule->type));
    }
    if (spend_on(reader, scope, proto)) {
        return reader->error->status;
    }
    if (attribute->type != OPD_ATTRIBUTE_TENSOR) {
        return copy_items(&reader->graph->pool, proto, attribute) ? OPD_OK
                                                                  : FAIL_NO_MEMORY(reader->error);
    }
    struct value *value = graph_add_value(reader->graph, rule->name);
    if (!value) {
        return FAIL_NO_MEMORY(reader->error);
    }
    attribute->count = 1;
    attribute->tensor = &value->base;
    if (read_tensor(reader, scope, proto, value)) {
        return reader->error->status;
    }
    /* node_check() brings it into memory, whatever its size. */
    return scope_count_bytes(reader, scope, value_bytes(value));
}

opd_status attributes_read(struct onnx_reader *reader, const struct scope *scope,
                           const Onnx__Node *proto, struct node *node)
{
    struct pool *pool = &reader->graph->pool;
    const opd_attribute **list = pool_allocate(pool, proto->n_attributes, sizeof *list);
    opd_attribute *attributes = pool_allocate(pool, proto->n_attributes, sizeof *attributes);
    size_t count = 0;

    if (!list || !attributes) {
        return FAIL_NO_MEMORY(reader->error);
    }
    for (size_t i = 0; i < proto->n_attributes; i++) {
        const char *name = proto->attributes[i]->name;
        const Onnx__Attribute *source = resolve(scope, proto->attributes[i]);
        const opd_attribute_rule *rule = declaration_rule(node->declaration, name);

        /* Up to opset 5, many operators had this hint for Caffe2's memory planner. */
        if (!source || (!rule && strcmp(name, "consumed_inputs") == 0)) {
            continue;
        }
        /* The host's own operators have subgraphs, and Optional a type that opd has no use for. */
        if (!rule && node_flow_op(node) && (source->graph || strcmp(name, "type") == 0)) {
            continue;
        }
        if (!rule) {
            return declaration_refuse(node->declaration, name, reader->error);
        }
        if (read_attribute(reader, scope, source, rule, &attributes[count])) {
            return reader->error->status;
        }
        list[count] = &attributes[count];
        count++;
    }
    node->base.attributes = list;
    node->base.attribute_count = count;
    return OPD_OK;
}

static opd_status set_numbers(struct value *value, opd_dtype dtype, int rank, size_t count,
                              const void *items, opd_error *error)
{
    int64_t length = (int64_t)count;

    if (value_set_shape(value, dtype, rank, &length, error)) {
        return error->status;
    }
    struct constant *constant = constant_new(value_bytes(value));
    if (constant && count > 0) {
        memcpy(constant->data, items, constant->bytes);
    }
    return value_set_constant(value, constant, error);
}

opd_status attributes_read_constant(struct onnx_reader *reader, const struct scope *scope,
                                    const Onnx__Node *proto, struct value *value)
{
    const Onnx__Attribute *source = NULL;
    const char *name = NULL;
    opd_error *error = reader->error;
    size_t count = 0;

    for (size_t i = 0; i < proto->n_attributes; i++) {
        const Onnx__Attribute *resolved = resolve(scope, proto->attributes[i]);

        if (resolved) {
            source = resolved;
            name = proto->attributes[i]->name;
            count++;
        }
    }
    if (count != 1) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it has %zu attributes; expected one", count);
    }
    if (spend_on(reader, scope, source)) {
        return error->status;
    }
    if (strcmp(name, "value") == 0) {
        return read_tensor(reader, scope, source, value);
    }
    if (strcmp(name, "value_float") == 0 &&
        choose_type(source, OPD_ATTRIBUTE_FLOAT) == OPD_ATTRIBUTE_FLOAT) {
        return set_numbers(value, OPD_FLOAT32, 0, 1, &source->one_float, error);
    }
    if (strcmp(name, "value_int") == 0 &&
        choose_type(source, OPD_ATTRIBUTE_INT) == OPD_ATTRIBUTE_INT) {
        return set_numbers(value, OPD_INT64, 0, 1, &source->one_int, error);
    }
    if (strcmp(name, "value_floats") == 0 &&
        choose_type(source, OPD_ATTRIBUTE_FLOATS) == OPD_ATTRIBUTE_FLOATS) {
        return set_numbers(value, OPD_FLOAT32, 1, source->n_floats, source->floats, error);
    }
    if (strcmp(name, "value_ints") == 0 &&
        choose_type(source, OPD_ATTRIBUTE_INTS) == OPD_ATTRIBUTE_INTS) {
        return set_numbers(value, OPD_INT64, 1, source->n_ints, source->ints, error);
    }
    return OPD_FAIL(error, OPD_UNSUPPORTED,
                    "attribute \"%.200s\" is not supported; expected value, value_float, "
                    "value_floats, value_int or value_ints, of the type that its name says",
                    name);
}

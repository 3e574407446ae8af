#include "daemon/worker/jobs/attributes.h"

#include <math.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/engine/graph/move.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/text.h"

/* NULL for what is no text, and when memory is short. */
static const char *read_string(struct pool *pool, const msgpack_object *object)
{
    if (object->type != MSGPACK_OBJECT_STR && object->type != MSGPACK_OBJECT_BIN) {
        return NULL;
    }
    const char *bytes =
        object->type == MSGPACK_OBJECT_STR ? object->via.str.ptr : object->via.bin.ptr;
    size_t size = object->type == MSGPACK_OBJECT_STR ? object->via.str.size : object->via.bin.size;
    char *text = pool_allocate(pool, size + 1, 1);
    if (text && size > 0) {
        memcpy(text, bytes, size);
    }
    return text && strlen(text) == size ? text : NULL;
}

/* True is 1, and so is 1.0. */
static bool read_int(const msgpack_object *object, int64_t *value)
{
    double real;
    bool truth;

    if (unpack_int(object, value)) {
        return true;
    }
    if (unpack_bool(object, &truth)) {
        *value = truth;
        return true;
    }
    if (unpack_double(object, &real) && fabs(real) <= 0x1p53 && real == floor(real)) {
        *value = (int64_t)real;
        return true;
    }
    return false;
}

static bool read_item(struct pool *pool, opd_attribute_type type, const msgpack_object *object,
                      void *items, size_t index)
{
    double real;

    switch (type) {
    case OPD_ATTRIBUTE_INT:
    case OPD_ATTRIBUTE_INTS:
        return read_int(object, (int64_t *)items + index);
    case OPD_ATTRIBUTE_FLOAT:
    case OPD_ATTRIBUTE_FLOATS:
        if (!unpack_double(object, &real)) {
            return false;
        }
        ((float *)items)[index] = (float)real;
        return true;
    default:
        ((const char **)items)[index] = read_string(pool, object);
        return ((const char **)items)[index];
    }
}

static opd_status read_tensor(struct model *model, opd_attribute *attribute,
                              const msgpack_object *object, opd_error *error)
{
    struct value *value = NULL;
    opd_tensor tensor;

    if (!unpack_tensor(object, TENSOR_IN_REQUEST, model->engine->max_bytes, &tensor, error)) {
        value = graph_add_constant(&model->graph, attribute->name, tensor.dtype, tensor.rank,
                                   tensor.shape, error);
    }
    if (!value) {
        return error_prefix(error, "attribute \"%s\": ", attribute->name);
    }
    opd_tensor dense = value_tensor(value, value->constant->data);
    move_tensor(model->engine->host, &dense, &tensor);
    attribute->tensor = &value->base;
    return OPD_OK;
}

/* One item serves as a list of one. */
static opd_status read_value(struct model *model, opd_attribute *attribute,
                             const msgpack_object *object, opd_error *error)
{
    struct pool *pool = &model->graph.pool;
    bool list = attribute->type >= OPD_ATTRIBUTE_INTS && object->type == MSGPACK_OBJECT_ARRAY;

    attribute->count = list ? object->via.array.size : 1;
    if (attribute->type == OPD_ATTRIBUTE_TENSOR) {
        return read_tensor(model, attribute, object, error);
    }
    void *items = pool_allocate(pool, attribute->count, sizeof(int64_t));
    if (!items) {
        return FAIL_NO_MEMORY(error);
    }
    attribute->ints = items;
    for (size_t i = 0; i < attribute->count; i++) {
        if (!read_item(pool, attribute->type, list ? &object->via.array.ptr[i] : object, items,
                       i)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "attribute \"%s\": expected %s",
                            attribute->name, attribute_type_name(attribute->type));
        }
    }
    return OPD_OK;
}

opd_status attributes_unpack(struct model *model, struct node *node, const msgpack_object *attrs,
                             opd_error *error)
{
    struct pool *pool = &model->graph.pool;
    size_t count = attrs ? attrs->via.map.size : 0;
    const opd_attribute **list = pool_allocate(pool, count, sizeof *list);

    if (!list) {
        return FAIL_NO_MEMORY(error);
    }
    node->base.attributes = list;
    for (size_t i = 0; i < count; i++) {
        const msgpack_object_kv *pair = &attrs->via.map.ptr[i];

        if (pair->val.type == MSGPACK_OBJECT_NIL) {
            continue;
        }
        const char *name = read_string(pool, &pair->key);
        const opd_attribute_rule *rule = name ? declaration_rule(node->declaration, name) : NULL;
        if (!rule) {
            return declaration_refuse(node->declaration, name ? name : "", error);
        }
        opd_attribute *attribute = pool_allocate(pool, 1, sizeof *attribute);
        if (!attribute) {
            return FAIL_NO_MEMORY(error);
        }
        attribute->name = rule->name;
        attribute->type = rule->type;
        list[node->base.attribute_count++] = attribute;
        if (read_value(model, attribute, &pair->val, error)) {
            return error->status;
        }
    }
    return OPD_OK;
}

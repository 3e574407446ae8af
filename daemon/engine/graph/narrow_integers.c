#include "daemon/engine/graph/narrow_integers.h"

#include <string.h>

#include "daemon/base/memory.h"

enum {
    ONNX_UINT4 = 21,
    ONNX_INT4 = 22,
    ONNX_UINT2 = 25,
    ONNX_INT2 = 26,
};

int narrow_bits(int32_t type)
{
    if (type == ONNX_UINT4 || type == ONNX_INT4) {
        return 4;
    }
    return type == ONNX_UINT2 || type == ONNX_INT2 ? 2 : 0;
}

opd_dtype narrow_dtype(int32_t type)
{
    return type == ONNX_INT4 || type == ONNX_INT2 ? OPD_INT8 : OPD_UINT8;
}

opd_status narrow_unpack(struct value *value, int32_t type, struct constant *packed,
                         opd_error *error)
{
    int bits = narrow_bits(type);
    int sign = narrow_dtype(type) == OPD_INT8 ? 1 << (bits - 1) : 0;

    if (constant_pin(packed, error)) {
        return error->status;
    }
    struct constant *constant = constant_new(value_bytes(value));

    for (size_t i = 0; constant && i < constant->bytes; i++) {
        ((int8_t *)constant->data)[i] =
            (int8_t)((narrow_field(packed->data, i, bits) ^ sign) - sign);
    }
    constant_unpin(packed);
    value->narrow_type = type;
    return value_set_constant(value, constant, error);
}

int32_t narrow_type_of(const struct value *value)
{
    while (value && value->base.producer && value->base.producer->declaration->view &&
           !node_find_attribute(node_of(value->base.producer), "to")) {
        value = node_in(node_of(value->base.producer), 0);
    }
    return value ? value->narrow_type : 0;
}

opd_status narrow_set_output_type(struct graph *graph, struct node *node, opd_error *error)
{
    int64_t type = node_has_op(node, "QuantizeLinear") ? narrow_type_of(node_in(node, 2)) : 0;
    size_t count = node->base.attribute_count;

    if (!type || node_int_attribute(node, "output_dtype", 0)) {
        return OPD_OK;
    }
    opd_attribute named = {"output_dtype", OPD_ATTRIBUTE_INT, 1,
                           .ints = pool_copy(&graph->pool, &type, 1, sizeof type)};
    const opd_attribute **list = pool_allocate(&graph->pool, count + 1, sizeof *list);

    /* The first of a name is the one that counts. */
    if (!named.ints || !list || !(list[0] = pool_copy(&graph->pool, &named, 1, sizeof named))) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        list[i + 1] = node->base.attributes[i];
    }
    node->base.attributes = list;
    node->base.attribute_count++;
    return OPD_OK;
}

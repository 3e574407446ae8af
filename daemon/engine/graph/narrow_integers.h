/* ONNX's integers of 4 and 2 bits, which only constants may have. Each is held in a byte. */
#ifndef ENGINE_GRAPH_NARROW_INTEGERS_H
#define ENGINE_GRAPH_NARROW_INTEGERS_H

#include "daemon/engine/graph/graph.h"

/* The width of an ONNX type, or 0 if it is none of these. */
int narrow_bits(int32_t type);

/* The dtype that holds it. */
opd_dtype narrow_dtype(int32_t type);

/* Number `index` of the fields that fill each byte from its lowest bit. */
static inline uint8_t narrow_field(const uint8_t *bytes, size_t index, int bits)
{
    return bytes[index * bits / 8] >> index * bits % 8 & ((1 << bits) - 1);
}

/* Makes `value`, which has its shape, the constant that the bytes of `packed` hold. */
opd_status narrow_unpack(struct value *value, int32_t type, struct constant *packed,
                         opd_error *error);

/* The narrow type of a constant, or of a view of one. 0 for any other value, and for NULL. */
int32_t narrow_type_of(const struct value *value);

/* Has a QuantizeLinear with a narrow zero point name that type, so that it saturates there. */
opd_status narrow_set_output_type(struct graph *graph, struct node *node, opd_error *error);

#endif

/* From the bytes of a file to the schema's structs. */
#ifndef ONNX_WIRE_H
#define ONNX_WIRE_H

#include "daemon/base/pool.h"
#include "daemon/engine/graph/constant.h"
#include "daemon/engine/onnx/schema.pb-c.h"

enum {
    WIRE_FLOAT_DATA = 4,
    WIRE_RAW_DATA = 9,
    WIRE_DOUBLE_DATA = 10,
};

/* The model lives in `pool`, and has a graph. Its strings are UTF-8 and never NULL, its nesting is
 * shallow, and its lists of attributes and opsets are short. */
opd_status wire_read(const struct store *file, struct pool *pool, const Onnx__Model **model,
                     opd_error *error);

#endif

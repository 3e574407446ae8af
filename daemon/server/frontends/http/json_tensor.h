/* A tensor's elements as a JSON array, and the protocol's names for their types. The bytes may lie
 * at any alignment. Any thread may call these. */
#ifndef SERVER_FRONTENDS_HTTP_JSON_TENSOR_H
#define SERVER_FRONTENDS_HTTP_JSON_TENSOR_H

#include "daemon/server/frontends/http/json_reader.h"
#include "daemon/server/frontends/http/json_writer.h"

/* "FP32". For an unknown name, OPD_DTYPE_NONE. */
const char *datatype_name(opd_dtype dtype);
opd_dtype datatype_from_name(const char *name);

/* The protocol has 16-bit floats in binary only. */
static inline bool datatype_fits_json(opd_dtype dtype)
{
    return dtype != OPD_FLOAT16 && dtype != OPD_BFLOAT16;
}

/* Reads an array from envelope_array(), flat or nested. Sets *count to the number of its elements,
 * and stores the first `capacity` of them. */
opd_status elements_read(struct http_span array, opd_dtype dtype, void *to, size_t capacity,
                         size_t *count, opd_error *error);

/* Writes a flat array. A writer without memory only grows by the most that this could take. */
void elements_write(struct json_writer *writer, opd_dtype dtype, const char *from, size_t count);

#endif

/* A tensor's elements as a JSON array. The bytes may lie
 * at any alignment. Any thread may call these. */
#ifndef SERVER_FRONTENDS_HTTP_JSON_TENSOR_H
#define SERVER_FRONTENDS_HTTP_JSON_TENSOR_H

#include "daemon/server/frontends/oip/inference.h"
#include "daemon/server/frontends/oip/json_writer.h"

extern const struct element_codec json_codec;

/* Reads an array from envelope_array(), flat or nested. Sets *count to the number of its elements,
 * and stores the first `capacity` of them. */
opd_status elements_read(struct byte_span array, opd_dtype dtype, void *to, size_t capacity,
                         size_t *count, opd_error *error);

/* Writes a flat array. A writer without memory only grows by the most that this could take. */
void elements_write(struct json_writer *writer, opd_dtype dtype, const char *from, size_t count);

#endif

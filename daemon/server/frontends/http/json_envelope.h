/* Parses a request's JSON, except for its tensors' arrays.
 *
 * jansson would make a heap object of each element, and refuses the NaN and Infinity that clients
 * of this protocol send. So each array that lies three containers deep, as an input's `shape` and
 * `data` do, is left in the text for json_tensor.h to read. Any thread may call these. */
#ifndef SERVER_FRONTENDS_HTTP_JSON_ENVELOPE_H
#define SERVER_FRONTENDS_HTTP_JSON_ENVELOPE_H

#include "daemon/server/frontends/oip/json_reader.h"
#include "daemon/server/frontends/oip/span.h"

/* *root is an object, or NULL after failure. */
opd_status envelope_parse(struct byte_span text, json_t **root, opd_error *error);

/* The text of such an array, with its brackets. False if the value, which may be NULL, is none. */
bool envelope_array(struct byte_span text, const json_t *value, struct byte_span *array);

#endif

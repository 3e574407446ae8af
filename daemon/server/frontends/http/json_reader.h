/* Parses a request's JSON, except for its tensors' arrays.
 *
 * jansson would make a heap object of each element, and refuses the NaN and Infinity that clients
 * of this protocol send. So each array that lies three containers deep, as an input's `shape` and
 * `data` do, is left in the text for json_tensor.h to read. Any thread may call these. */
#ifndef SERVER_FRONTENDS_HTTP_JSON_READER_H
#define SERVER_FRONTENDS_HTTP_JSON_READER_H

#include <jansson.h>
#include <opd/types.h>

struct http_span {
    const char *data;
    size_t size;
};

/* *root is an object, or NULL after failure. */
opd_status envelope_parse(struct http_span text, json_t **root, opd_error *error);

/* The text of such an array, with its brackets. False if the value, which may be NULL, is none. */
bool envelope_array(struct http_span text, const json_t *value, struct http_span *array);

/* Failure is sticky: after the first, the readers below find nothing. */
struct json_reader {
    opd_status status;
    opd_error *error;
};

/* These take NULL for `object`, and give NULL or `fallback` for a key that is absent or null. */
json_t *read_object(struct json_reader *reader, const json_t *object, const char *key);
json_t *read_array(struct json_reader *reader, const json_t *object, const char *key);
const char *read_string(struct json_reader *reader, const json_t *object, const char *key);
bool read_flag(struct json_reader *reader, const json_t *object, const char *key, bool fallback);
int64_t read_count(struct json_reader *reader, const json_t *object, const char *key,
                   int64_t fallback);

/* Does nothing after a failure. */
__attribute__((format(printf, 3, 4))) void reader_fail(struct json_reader *reader,
                                                       opd_status status, const char *format, ...);

#endif

/* Reads typed values from JSON objects, in which both protocols keep a request's parameters. Any
 * thread may call these. */
#ifndef SERVER_FRONTENDS_OIP_JSON_READER_H
#define SERVER_FRONTENDS_OIP_JSON_READER_H

#include <jansson.h>
#include <opd/types.h>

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

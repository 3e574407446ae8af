#include "daemon/server/frontends/oip/json_reader.h"

#include <stdio.h>

void reader_fail(struct json_reader *reader, opd_status status, const char *format, ...)
{
    va_list arguments;

    if (reader->status != OPD_OK) {
        return;
    }
    reader->status = status;
    reader->error->status = status;
    va_start(arguments, format);
    (void)vsnprintf(reader->error->message, sizeof reader->error->message, format, arguments);
    va_end(arguments);
}

/* `types` is a set of json_types. */
static json_t *read_value(struct json_reader *reader, const json_t *object, const char *key,
                          unsigned types, const char *expected)
{
    json_t *value = json_object_get(object, key);

    if (value && !json_is_null(value) && !(types >> json_typeof(value) & 1)) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "%s: expected %s", key, expected);
    }
    return reader->status == OPD_OK && !json_is_null(value) ? value : NULL;
}

json_t *read_object(struct json_reader *reader, const json_t *object, const char *key)
{
    return read_value(reader, object, key, 1U << JSON_OBJECT, "an object");
}

json_t *read_array(struct json_reader *reader, const json_t *object, const char *key)
{
    return read_value(reader, object, key, 1U << JSON_ARRAY, "an array");
}

const char *read_string(struct json_reader *reader, const json_t *object, const char *key)
{
    return json_string_value(read_value(reader, object, key, 1U << JSON_STRING, "a string"));
}

bool read_flag(struct json_reader *reader, const json_t *object, const char *key, bool fallback)
{
    const json_t *value =
        read_value(reader, object, key, 1U << JSON_TRUE | 1U << JSON_FALSE, "true or false");

    return value ? json_is_true(value) : fallback;
}

int64_t read_count(struct json_reader *reader, const json_t *object, const char *key,
                   int64_t fallback)
{
    const json_t *value = read_value(reader, object, key, 1U << JSON_INTEGER, "a whole number");

    if (json_integer_value(value) < 0) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "%s: expected a number that is not negative",
                    key);
        return fallback;
    }
    return value ? json_integer_value(value) : fallback;
}

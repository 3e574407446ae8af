#include "daemon/server/frontends/http/json_reader.h"

#include <stdlib.h>

#include "daemon/base/size.h"
#include "daemon/server/frontends/http/json_writer.h"

enum {
    ARRAY_DEPTH = 3,
    LONGEST_ENVELOPE = 256 << 10,
    MOST_GROWTH = 16, /* of text in which [] became [offset,size] */
};

/* These return the position past the end of what starts at `at`, or SIZE_MAX if it has none. */
static size_t skip_string(struct http_span text, size_t at)
{
    for (at++; at < text.size; at += text.data[at] == '\\' ? 2 : 1) {
        if (text.data[at] == '"') {
            return at + 1;
        }
    }
    return SIZE_MAX;
}

static size_t skip_array(struct http_span text, size_t at)
{
    for (size_t depth = 0; at < text.size;) {
        char next = text.data[at];

        at = next == '"' ? skip_string(text, at) : at + 1;
        depth += next == '[';
        if (next == ']' && --depth == 0) {
            return at;
        }
    }
    return SIZE_MAX;
}

/* Copies the text, with [offset,size] for each deep array. False if something is left open. */
static bool cut_arrays(struct http_span text, struct json_writer *envelope)
{
    int64_t depth = 0;

    for (size_t at = 0, end; at < text.size && !writer_is_full(envelope); at = end) {
        char next = text.data[at];
        bool cut = next == '[' && depth == ARRAY_DEPTH;

        end = cut ? skip_array(text, at) : next == '"' ? skip_string(text, at) : at + 1;
        if (end == SIZE_MAX) {
            return false;
        }
        if (cut) {
            write_format(envelope, "[%zu,%zu]", at, end - at);
        } else {
            write_bytes(envelope, text.data + at, end - at);
            depth += (next == '[' || next == '{') - (next == ']' || next == '}');
        }
    }
    return true;
}

static opd_status load(struct http_span text, struct json_writer *envelope, json_t **root,
                       opd_error *error)
{
    json_error_t fault;

    if (!cut_arrays(text, envelope)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the JSON is not valid: it ends inside a string or an array");
    }
    if (writer_is_full(envelope)) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the JSON has more than %d bytes outside its inputs' arrays",
                        LONGEST_ENVELOPE);
    }
    *root = json_loadb(envelope->data, envelope->size, JSON_REJECT_DUPLICATES, &fault);
    if (!*root) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the JSON is not valid: %s", fault.text);
    }
    return OPD_OK;
}

opd_status envelope_parse(struct http_span text, json_t **root, opd_error *error)
{
    struct json_writer envelope = {.capacity = size_min(MOST_GROWTH * text.size, LONGEST_ENVELOPE)};
    size_t start = 0;

    *root = NULL;
    while (start < text.size && (unsigned char)text.data[start] <= ' ') {
        start++;
    }
    if (start == text.size || text.data[start] != '{') {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the body is not a JSON object");
    }
    envelope.data = malloc(envelope.capacity);
    if (!envelope.data) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    opd_status status = load(text, &envelope, root, error);
    free(envelope.data);
    return status;
}

bool envelope_array(struct http_span text, const json_t *value, struct http_span *array)
{
    size_t offset = (size_t)json_integer_value(json_array_get(value, 0));
    size_t size = (size_t)json_integer_value(json_array_get(value, 1));

    if (size == 0 || size_add(offset, size) > text.size) {
        return false;
    }
    *array = (struct http_span){text.data + offset, size};
    return true;
}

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

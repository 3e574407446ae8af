#include "daemon/server/frontends/http/json_envelope.h"

#include <stdlib.h>

#include "daemon/base/size.h"
#include "daemon/server/frontends/oip/json_writer.h"

enum {
    ARRAY_DEPTH = 3,
    LONGEST_ENVELOPE = 256 << 10,
    MOST_GROWTH = 16, /* of text in which [] became [offset,size] */
};

/* These return the position past the end of what starts at `at`, or SIZE_MAX if it has none. */
static size_t skip_string(struct byte_span text, size_t at)
{
    for (at++; at < text.size; at += text.data[at] == '\\' ? 2 : 1) {
        if (text.data[at] == '"') {
            return at + 1;
        }
    }
    return SIZE_MAX;
}

static size_t skip_array(struct byte_span text, size_t at)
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
static bool cut_arrays(struct byte_span text, struct json_writer *envelope)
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

static opd_status load(struct byte_span text, struct json_writer *envelope, json_t **root,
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

opd_status envelope_parse(struct byte_span text, json_t **root, opd_error *error)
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

bool envelope_array(struct byte_span text, const json_t *value, struct byte_span *array)
{
    size_t offset = (size_t)json_integer_value(json_array_get(value, 0));
    size_t size = (size_t)json_integer_value(json_array_get(value, 1));

    if (size == 0 || size_add(offset, size) > text.size) {
        return false;
    }
    *array = (struct byte_span){text.data + offset, size};
    return true;
}

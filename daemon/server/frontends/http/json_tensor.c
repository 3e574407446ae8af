#include "daemon/server/frontends/http/json_tensor.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "daemon/base/size.h"
#include "daemon/server/frontends/http/json_files.h"

/* The most that an element takes as text. */
static const size_t widest[] = {
    [OPD_FLOAT32] = 15, [OPD_FLOAT64] = 24, [OPD_INT8] = 4,    [OPD_UINT8] = 3,
    [OPD_INT16] = 6,    [OPD_INT32] = 11,   [OPD_INT64] = 20,  [OPD_BOOL] = 5,
    [OPD_UINT16] = 5,   [OPD_UINT32] = 10,  [OPD_UINT64] = 20,
};

/* The machine is little-endian, so a narrow integer is the start of a wide one. */
union element {
    float f32;
    double f64;
    uint8_t u8;
    uint64_t u64;
};

/* The text is not terminated, but it ends in a bracket, at which every scan below stops. Each
 * returns the position past what it took, or NULL. */

static const char *skip_word(const char *at, const char *word)
{
    for (; *word; word++, at++) {
        if (*at != *word) {
            return NULL;
        }
    }
    return at;
}

static const char *skip_digits(const char *start)
{
    const char *at = start;

    while (*at >= '0' && *at <= '9') {
        at++;
    }
    return at > start ? at : NULL;
}

static const char *skip_integer(const char *at)
{
    at += *at == '-';
    return *at == '0' ? at + 1 : skip_digits(at);
}

static const char *skip_number(const char *at)
{
    at = skip_integer(at);
    if (at && *at == '.') {
        at = skip_digits(at + 1);
    }
    if (at && (*at == 'e' || *at == 'E')) {
        at = skip_digits(at + 1 + (at[1] == '+' || at[1] == '-'));
    }
    return at;
}

static const char *scan_float(const char *at, opd_dtype dtype, union element *element)
{
    const char *end = skip_number(at);
    double value = 0;

    if (end) {
        /* A sanitizer's strtod() would look for the text's end, so it gets a copy. */
        char text[400];
        size_t size = (size_t)(end - at);

        if (size >= sizeof text) {
            return NULL;
        }
        memcpy(text, at, size);
        text[size] = '\0';
        value = dtype == OPD_FLOAT32 ? strtof(text, NULL) : strtod(text, NULL);
        end = isfinite(value) ? end : NULL;
    } else if (*at == 'N') {
        end = skip_word(at, "NaN");
        value = NAN;
    } else {
        end = skip_word(at + (*at == '-'), "Infinity");
        value = *at == '-' ? -INFINITY : INFINITY;
    }
    if (dtype == OPD_FLOAT32) {
        element->f32 = (float)value;
    } else {
        element->f64 = value;
    }
    return end;
}

static const char *scan_integer(const char *at, opd_dtype dtype, union element *element)
{
    const char *end = skip_integer(at);
    bool negative = *at == '-';
    uint64_t magnitude = 0;

    for (at += negative; end && at < end; at++) {
        if (__builtin_mul_overflow(magnitude, 10, &magnitude) ||
            __builtin_add_overflow(magnitude, *at - '0', &magnitude)) {
            return NULL;
        }
    }
    element->u64 = negative ? -magnitude : magnitude;
    if (magnitude > (uint64_t)INT64_MAX + negative) {
        return dtype == OPD_UINT64 && !negative ? end : NULL;
    }
    return datatype_holds(dtype, (int64_t)element->u64) ? end : NULL;
}

static bool is_space(char character)
{
    return character == ' ' || character == '\n' || character == '\t' || character == '\r';
}

static bool ends_element(char character)
{
    return character == ',' || character == ']' || is_space(character);
}

static const char *scan_element(const char *at, opd_dtype dtype, union element *element)
{
    const char *end;

    if (dtype == OPD_FLOAT32 || dtype == OPD_FLOAT64) {
        end = scan_float(at, dtype, element);
    } else if (dtype == OPD_BOOL) {
        element->u8 = *at == 't';
        end = skip_word(at, element->u8 ? "true" : "false");
    } else {
        end = scan_integer(at, dtype, element);
    }
    return end && ends_element(*end) ? end : NULL;
}

static opd_status bad_element(const char *at, size_t index, opd_dtype dtype, opd_error *error)
{
    int size = 1;

    while (*at != ']' && size < 40 && !ends_element(at[size])) {
        size++;
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "element %zu is %.*s, which %s cannot hold", index,
                    size, at, datatype_name(dtype));
}

opd_status elements_read(struct byte_span array, opd_dtype dtype, void *to, size_t capacity,
                         size_t *count, opd_error *error)
{
    enum {
        AFTER_OPENING,
        AFTER_COMMA,
        AFTER_VALUE
    } place = AFTER_COMMA;
    size_t size = opd_dtype_size(dtype);
    union element element;

    *count = 0;
    for (const char *at = array.data, *next; at < array.data + array.size; at = next) {
        next = at + 1;
        if (is_space(*at)) {
            continue;
        }
        if (*at == ']' ? place == AFTER_COMMA : (*at == ',') != (place == AFTER_VALUE)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "a comma is missing, or is one too many, before element %zu", *count);
        }
        place = *at == '[' ? AFTER_OPENING : *at == ',' ? AFTER_COMMA : AFTER_VALUE;
        if (place != AFTER_VALUE || *at == ']') {
            continue;
        }
        next = scan_element(at, dtype, &element);
        if (!next) {
            return bad_element(at, *count, dtype, error);
        }
        if (*count < capacity) {
            memcpy((char *)to + *count * size, &element, size);
        }
        ++*count;
    }
    return OPD_OK;
}

/* With the digits that bring the same value back. */
static void write_float(struct json_writer *writer, double value, int digits)
{
    if (isnan(value)) {
        write_text(writer, "NaN");
    } else if (isinf(value)) {
        write_text(writer, value < 0 ? "-Infinity" : "Infinity");
    } else if (value == 0) {
        write_text(writer, signbit(value) ? "-0.0" : "0.0"); /* -0 would be read as an integer */
    } else {
        write_format(writer, "%.*g", digits, value);
    }
}

static void write_element(struct json_writer *writer, opd_dtype dtype, union element element)
{
    size_t spare_bits = 64 - 8 * opd_dtype_size(dtype);

    switch (dtype) {
    case OPD_FLOAT32:
        write_float(writer, element.f32, 9);
        break;
    case OPD_FLOAT64:
        write_float(writer, element.f64, 17);
        break;
    case OPD_BOOL:
        write_text(writer, element.u8 ? "true" : "false");
        break;
    case OPD_UINT8:
    case OPD_UINT16:
    case OPD_UINT32:
    case OPD_UINT64:
        write_format(writer, "%" PRIu64, element.u64);
        break;
    default: /* signed, so the top bit of its own width is extended */
        write_format(writer, "%" PRId64, (int64_t)(element.u64 << spare_bits) >> spare_bits);
        break;
    }
}

void elements_write(struct json_writer *writer, opd_dtype dtype, const char *from, size_t count)
{
    size_t size = opd_dtype_size(dtype);

    write_text(writer, "[");
    if (!writer->data) {
        writer->size = size_add(writer->size, size_multiply(count, widest[dtype] + 1));
    }
    for (size_t i = 0; i < count && !writer_is_full(writer); i++) {
        union element element = {.u64 = 0};

        memcpy(&element, from + i * size, size);
        write_text(writer, i > 0 ? "," : "");
        write_element(writer, dtype, element);
    }
    write_text(writer, "]");
}

static opd_status check(struct byte_span array, opd_dtype dtype, size_t count, opd_error *error)
{
    if (!datatype_has_elements(dtype)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "JSON cannot carry %s; send it as binary data",
                        datatype_name(dtype));
    }
    if (count > array.size / 2) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "data has fewer elements than the shape's %zu",
                        count);
    }
    return OPD_OK;
}

const struct element_codec json_codec = {"data", check, elements_read, files_find_json};

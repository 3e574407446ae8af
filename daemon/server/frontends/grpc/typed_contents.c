#include "daemon/server/frontends/grpc/typed_contents.h"

#include <inttypes.h>

#include "daemon/base/size.h"
#include "daemon/server/frontends/grpc/wire.h"

enum {
    BOOL_CONTENTS = 1,
    INT_CONTENTS,
    INT64_CONTENTS,
    UINT_CONTENTS,
    UINT64_CONTENTS,
    FP32_CONTENTS,
    FP64_CONTENTS,
    BYTES_CONTENTS,
};

static const char *const field_names[] = {
    NULL,
    "bool_contents",
    "int_contents",
    "int64_contents",
    "uint_contents",
    "uint64_contents",
    "fp32_contents",
    "fp64_contents",
    "bytes_contents",
};

static unsigned field_for(opd_dtype dtype)
{
    switch (dtype) {
    case OPD_BOOL:
        return BOOL_CONTENTS;
    case OPD_INT64:
        return INT64_CONTENTS;
    case OPD_UINT8:
    case OPD_UINT16:
    case OPD_UINT32:
        return UINT_CONTENTS;
    case OPD_UINT64:
        return UINT64_CONTENTS;
    case OPD_FLOAT32:
        return FP32_CONTENTS;
    case OPD_FLOAT64:
        return FP64_CONTENTS;
    default:
        return INT_CONTENTS;
    }
}

static opd_status wrong_field(const char *datatype, unsigned number, opd_error *error)
{
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the elements of %s go in %s alone", datatype,
                    field_names[number]);
}

/* The elements so far. Those past `capacity` are only counted. */
struct elements {
    opd_dtype dtype;
    char *to;
    size_t capacity;
    size_t count;
};

/* The machine is little-endian, like the wire. */
static void add(struct elements *elements, const void *from, size_t count)
{
    size_t size = opd_dtype_size(elements->dtype);
    size_t kept = size_min(count, size_subtract(elements->capacity, elements->count));

    if (kept > 0) {
        memcpy(elements->to + elements->count * size, from, kept * size);
    }
    elements->count += count;
}

static opd_status add_integer(struct elements *elements, uint64_t varint, opd_error *error)
{
    unsigned number = field_for(elements->dtype);
    int64_t value = number == BOOL_CONTENTS  ? varint != 0
                    : number == INT_CONTENTS ? (int32_t)varint
                                             : (int64_t)varint;

    if (number != UINT64_CONTENTS && !datatype_holds(elements->dtype, value)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "element %zu is %" PRId64 ", which %s cannot hold", elements->count, value,
                        datatype_name(elements->dtype));
    }
    add(elements, &value, 1);
    return OPD_OK;
}

/* A field holds one element, or many that are packed. */
static opd_status add_field(struct elements *elements, struct wire_field field, opd_error *error)
{
    size_t size = opd_dtype_size(elements->dtype);
    bool is_varint = field.type == PROTOBUF_C_WIRE_TYPE_VARINT;
    bool is_packed = field.type == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED;

    if (field.number >= FP32_CONTENTS) {
        if (is_packed ? field.bytes.size % size != 0 : field.bytes.size != size) {
            return wire_malformed(error);
        }
        add(elements, field.bytes.data, field.bytes.size / size);
        return OPD_OK;
    }
    if (!is_packed) {
        return is_varint ? add_integer(elements, field.value, error) : wire_malformed(error);
    }
    while (wire_read_varint(&field.bytes, &field.value)) {
        if (add_integer(elements, field.value, error) != OPD_OK) {
            return error->status;
        }
    }
    return field.bytes.size == 0 ? OPD_OK : wire_malformed(error);
}

static opd_status read_elements(struct byte_span source, opd_dtype dtype, void *to, size_t capacity,
                                size_t *count, opd_error *error)
{
    struct elements elements = {dtype, to, capacity, 0};
    struct wire_field field;

    while (wire_read_field(&source, &field)) {
        if (field.number != field_for(dtype)) {
            return wrong_field(datatype_name(dtype), field_for(dtype), error);
        }
        if (add_field(&elements, field, error) != OPD_OK) {
            return error->status;
        }
    }
    *count = elements.count;
    return source.size == 0 ? OPD_OK : wire_malformed(error);
}

static opd_status check(struct byte_span source, opd_dtype dtype, size_t count, opd_error *error)
{
    if (!datatype_has_elements(dtype)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "contents cannot carry %s; send it in raw_input_contents",
                        datatype_name(dtype));
    }
    if (count > source.size) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "contents has fewer elements than the shape's %zu", count);
    }
    return OPD_OK;
}

static opd_status find_files(struct byte_span source, struct image_file *files, size_t count,
                             opd_error *error)
{
    struct wire_field field;

    for (size_t i = 0; i < count; i++) {
        if (!wire_read_field(&source, &field)) {
            return files_wrong_count(count, error);
        }
        if (field.number != BYTES_CONTENTS || field.type != PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED) {
            return wrong_field("BYTES", BYTES_CONTENTS, error);
        }
        files[i] = (struct image_file){field.bytes, field.bytes.size, NULL};
    }
    return source.size == 0 ? OPD_OK : files_wrong_count(count, error);
}

const struct element_codec contents_codec = {"contents", check, read_elements, find_files};

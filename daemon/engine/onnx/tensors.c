/* From a tensor in the file to a constant. */
#include <inttypes.h>
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/engine/graph/narrow_integers.h"
#include "daemon/engine/onnx/reader.h"
#include "proto/util/text.h"

enum {
    LOCATION_EXTERNAL = 1
};

opd_status tensor_dtype(int32_t type, const char *what, const char *name, opd_dtype *dtype,
                        opd_error *error)
{
    static const struct {
        opd_dtype dtype;
        const char *lacking;
    } types[] = {
        {0, "undefined"},      {OPD_FLOAT32, NULL}, {OPD_UINT8, NULL},     {OPD_INT8, NULL},
        {OPD_UINT16, NULL},    {OPD_INT16, NULL},   {OPD_INT32, NULL},     {OPD_INT64, NULL},
        {0, "string"},         {OPD_BOOL, NULL},    {OPD_FLOAT16, NULL},   {OPD_FLOAT64, NULL},
        {OPD_UINT32, NULL},    {OPD_UINT64, NULL},  {0, "complex64"},      {0, "complex128"},
        {OPD_BFLOAT16, NULL},  {0, "float8e4m3fn"}, {0, "float8e4m3fnuz"}, {0, "float8e5m2"},
        {0, "float8e5m2fnuz"}, {0, "uint4"},        {0, "int4"},           {0, "float4e2m1"},
    };
    bool listed = type >= 0 && (size_t)type < COUNT_OF(types);

    *dtype = listed ? types[type].dtype : OPD_DTYPE_NONE;
    if (*dtype) {
        return OPD_OK;
    }
    return OPD_FAIL(error, OPD_UNSUPPORTED,
                    "%s \"%.200s\" has the dtype %s (ONNX type %" PRId32 "), which opd lacks", what,
                    name, listed ? types[type].lacking : "unknown", type);
}

static opd_status disagreement(const struct value *value, uint64_t bytes, opd_error *error)
{
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                    "tensor \"%.200s\" has %" PRIu64 " bytes of data; expected %zu for %s %s",
                    value->base.name, bytes, value_bytes(value), opd_dtype_name(value->base.dtype),
                    list_text(value->base.rank, value->base.shape).text);
}

static const ProtobufCBinaryData *find_entry(const Onnx__Tensor *tensor, const char *key)
{
    for (size_t i = 0; i < tensor->n_external_data; i++) {
        if (strcmp(tensor->external_data[i]->key, key) == 0) {
            return &tensor->external_data[i]->value;
        }
    }
    return NULL;
}

/* Leaves `number` as it is if the entry is absent. */
static opd_status read_number(const Onnx__Tensor *tensor, const char *key, uint64_t *number,
                              opd_error *error)
{
    const ProtobufCBinaryData *text = find_entry(tensor, key);

    for (size_t i = 0; text && i < text->len; i++) {
        unsigned digit = text->data[i] - (unsigned)'0';

        if (digit > 9 || i >= 18) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "its %s is not a number of bytes", key);
        }
        *number = (i ? *number * 10 : 0) + digit;
    }
    return OPD_OK;
}

static opd_status read_range(struct onnx_reader *reader, const Onnx__Tensor *tensor,
                             const char *location, struct value *value)
{
    opd_error *error = reader->error;
    const struct extent *file;
    size_t bytes = value_bytes(value);
    uint64_t length = bytes;
    uint64_t offset = 0;

    if (read_number(tensor, "offset", &offset, error) ||
        read_number(tensor, "length", &length, error)) {
        return error->status;
    }
    /* Some writers mean "the rest" by a length of 0. */
    if (length != bytes && length != 0) {
        return disagreement(value, length, error);
    }
    if (files_find(&reader->files, location, &file, error)) {
        return error->status;
    }
    if (offset + bytes > file->size) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "it is too short: it has %" PRIu64 " bytes, and tensor \"%.200s\" ends at "
                        "%" PRIu64,
                        file->size, value->base.name, offset + bytes);
    }
    return value_set_constant(value, constant_new_stored(file->store, file->offset + offset, bytes),
                              error);
}

/* Without a value, it only finds the file. */
static opd_status read_external(struct onnx_reader *reader, const Onnx__Tensor *tensor,
                                struct value *value)
{
    const ProtobufCBinaryData *text = find_entry(tensor, "location");
    const struct extent *file;
    char location[PATH_MAX];

    if (!text || text->len == 0 || text->len >= PATH_MAX || memchr(text->data, 0, text->len)) {
        return OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT,
                        "tensor \"%.200s\" has external data, but no valid location for it",
                        value ? value->base.name : tensor->name);
    }
    memcpy(location, text->data, text->len);
    location[text->len] = '\0';
    if (value ? read_range(reader, tensor, location, value)
              : files_find(&reader->files, location, &file, reader->error)) {
        char shown[512];

        text_escape(shown, sizeof shown, location, text->len);
        return error_prefix(reader->error, "external data \"%s\": ", shown);
    }
    return OPD_OK;
}

opd_status tensor_find_file(struct onnx_reader *reader, const Onnx__Tensor *tensor)
{
    return tensor->data_location == LOCATION_EXTERNAL ? read_external(reader, tensor, NULL)
                                                      : OPD_OK;
}

static opd_status read_stored(struct onnx_reader *reader, const Onnx__Tensor *tensor,
                              struct value *value)
{
    opd_dtype dtype = value->base.dtype;
    bool fitting = tensor->stored_field == WIRE_RAW_DATA ||
                   (tensor->stored_field == WIRE_FLOAT_DATA && dtype == OPD_FLOAT32) ||
                   (tensor->stored_field == WIRE_DOUBLE_DATA && dtype == OPD_FLOAT64);

    if (!fitting || tensor->stored_bytes != value_bytes(value)) {
        return disagreement(value, fitting ? tensor->stored_bytes : 0, reader->error);
    }
    return value_set_constant(
        value, constant_new_stored(reader->files.model, tensor->stored_offset, value_bytes(value)),
        reader->error);
}

static opd_status read_typed(const Onnx__Tensor *tensor, struct value *value, opd_error *error)
{
    size_t size = opd_dtype_size(value->base.dtype);
    size_t step = size;
    size_t count;
    const void *items;

    switch (value->base.dtype) {
    case OPD_FLOAT32:
        items = tensor->float_data;
        count = tensor->n_float_data;
        break;
    case OPD_FLOAT64:
        items = tensor->double_data;
        count = tensor->n_double_data;
        break;
    case OPD_INT64:
        items = tensor->int64_data;
        count = tensor->n_int64_data;
        break;
    case OPD_UINT32:
    case OPD_UINT64:
        items = tensor->uint64_data;
        count = tensor->n_uint64_data;
        step = sizeof(uint64_t);
        break;
    default: /* narrower types lie in the low bits */
        items = tensor->int32_data;
        count = tensor->n_int32_data;
        step = sizeof(int32_t);
        break;
    }
    if (count * size != value_bytes(value)) {
        return disagreement(value, count * size, error);
    }
    struct constant *constant = constant_new(count * size);
    for (size_t i = 0; constant && i < count; i++) {
        memcpy((char *)constant->data + i * size, (const char *)items + i * step, size);
    }
    return value_set_constant(value, constant, error);
}

static opd_status read_elements(struct onnx_reader *reader, const Onnx__Tensor *tensor,
                                struct value *value)
{
    if (tensor->data_location == LOCATION_EXTERNAL) {
        return read_external(reader, tensor, value);
    }
    return tensor->stored_bytes > 0 ? read_stored(reader, tensor, value)
                                    : read_typed(tensor, value, reader->error);
}

static opd_status read_narrow(struct onnx_reader *reader, const Onnx__Tensor *tensor,
                              struct value *value)
{
    int64_t bytes = ((int64_t)value_bytes(value) * narrow_bits(tensor->type) + 7) / 8;
    struct value *packed = graph_add_value(reader->graph, value->base.name);

    if (!packed) {
        return FAIL_NO_MEMORY(reader->error);
    }
    if (value_set_shape(packed, OPD_UINT8, 1, &bytes, reader->error) ||
        read_elements(reader, tensor, packed)) {
        return reader->error->status;
    }
    return narrow_unpack(value, tensor->type, packed->constant, reader->error);
}

opd_status tensor_read(struct onnx_reader *reader, const Onnx__Tensor *tensor, struct value *value)
{
    bool narrow = narrow_bits(tensor->type) > 0;
    opd_dtype dtype = narrow_dtype(tensor->type);

    if ((!narrow &&
         tensor_dtype(tensor->type, "tensor", value->base.name, &dtype, reader->error)) ||
        value_set_shape(value, dtype, (int)tensor->n_dims, tensor->dims, reader->error)) {
        return reader->error->status;
    }
    return (narrow ? read_narrow : read_elements)(reader, tensor, value);
}

/* A tensor on the wire. */
#include "proto/msgpack/unpack.h"

#include <assert.h>
#include <inttypes.h>

#include "proto/util/text.h"

opd_format unpack_format(const msgpack_object *object)
{
    for (opd_format format = OPD_CONTIGUOUS; format <= OPD_CHANNELS_LAST_3D; format++) {
        if (unpack_equals(object, opd_format_name(format))) {
            return format;
        }
    }
    return OPD_FORMAT_NONE;
}

static opd_status read_dtype(const msgpack_object *object, opd_tensor *tensor, opd_error *error)
{
    for (opd_dtype dtype = OPD_FLOAT32; opd_dtype_size(dtype) > 0; dtype++) {
        if (unpack_equals(object, opd_dtype_name(dtype))) {
            tensor->dtype = dtype;
            return OPD_OK;
        }
    }
#define NAME(constant, name, size) " " name
    return unpack_mismatch("dtype", "one of" OPD_DTYPE_LIST(NAME), object, error);
#undef NAME
}

static opd_status read_shape(const msgpack_object *object, opd_tensor *tensor, opd_error *error)
{
    if (!object || object->type != MSGPACK_OBJECT_ARRAY) {
        return unpack_mismatch("shape", "an array of sizes", object, error);
    }
    if (object->via.array.size > OPD_MAX_RANK) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "shape has %" PRIu32 " axes; the limit is %d",
                        object->via.array.size, OPD_MAX_RANK);
    }
    tensor->rank = (int)object->via.array.size;
    for (int axis = 0; axis < tensor->rank; axis++) {
        const msgpack_object *size = &object->via.array.ptr[axis];

        if (!unpack_int(size, &tensor->shape[axis]) || tensor->shape[axis] < 0) {
            return unpack_mismatch("shape", "integers from 0 to 2^63-1", size, error);
        }
    }
    return OPD_OK;
}

static opd_status read_format(const msgpack_object *object, opd_tensor *tensor, opd_error *error)
{
    if (!object) {
        return OPD_OK;
    }
    tensor->format = unpack_format(object);
    if (tensor->format == OPD_FORMAT_NONE) {
        return unpack_mismatch("format",
                               "contiguous, column_major, channels_last_1d, channels_last or "
                               "channels_last_3d",
                               object, error);
    }
    return OPD_OK;
}

static opd_status read_strides(const msgpack_object *object, opd_tensor *tensor, opd_error *error)
{
    if (!object) {
        tensor->format = tensor->format ? tensor->format : OPD_CONTIGUOUS;
        return opd_format_strides(tensor->format, tensor->rank, tensor->shape, tensor->strides,
                                  error);
    }
    if (object->type != MSGPACK_OBJECT_ARRAY) {
        return unpack_mismatch("strides", "an array of integers", object, error);
    }
    if (object->via.array.size != (uint32_t)tensor->rank) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "strides has %" PRIu32 " entries, but shape %s has %d axes",
                        object->via.array.size, list_text(tensor->rank, tensor->shape).text,
                        tensor->rank);
    }
    for (int axis = 0; axis < tensor->rank; axis++) {
        const msgpack_object *stride = &object->via.array.ptr[axis];
        bool unused = tensor->shape[axis] == 1 && stride->type == MSGPACK_OBJECT_POSITIVE_INTEGER;

        if (!unpack_int(stride, &tensor->strides[axis]) && !unused) {
            return unpack_mismatch("strides", "signed 64-bit integers", stride, error);
        }
    }
    return OPD_OK;
}

/* Saturates, for a shape that has not been checked yet. */
static size_t dense_bytes(const opd_tensor *tensor)
{
    size_t bytes = opd_dtype_size(tensor->dtype);

    for (int axis = 0; axis < tensor->rank; axis++) {
        if (__builtin_mul_overflow(bytes, tensor->shape[axis], &bytes)) {
            bytes = SIZE_MAX;
        }
    }
    return bytes;
}

/* Data that does not match comes before a size past the limit: the shape is likelier at fault. */
static opd_status check_size(const opd_tensor *tensor, const msgpack_object *dense_data,
                             size_t max_bytes, opd_error *error)
{
    size_t bytes = dense_bytes(tensor);
    const char *over = bytes == SIZE_MAX ? "over " : "";

    if (dense_data && dense_data->via.bin.size != bytes) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "data has %" PRIu32 " bytes, but %s of shape %s takes %s%zu",
                        dense_data->via.bin.size, opd_dtype_name(tensor->dtype),
                        list_text(tensor->rank, tensor->shape).text, over, bytes);
    }
    if (bytes > max_bytes) {
        return OPD_FAIL(
            error, OPD_TOO_LARGE,
            "%s of shape %s expands to %s%zu bytes; the limit is %zu (--max-request-bytes)",
            opd_dtype_name(tensor->dtype), list_text(tensor->rank, tensor->shape).text, over, bytes,
            max_bytes);
    }
    return OPD_OK;
}

static opd_status place(opd_tensor *tensor, const msgpack_object_bin *data, int64_t offset,
                        opd_error *error)
{
    size_t element = opd_dtype_size(tensor->dtype);
    assert(element > 0);
    int64_t count = (int64_t)(data->size / element);
    int64_t first;
    int64_t end;

    tensor->data = (void *)data->ptr;
    opd_tensor_span(tensor, &first, &end);
    if (first == end) {
        return OPD_OK;
    }
    if (offset < 0 || offset >= count) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "offset %" PRId64 " lies outside data, which holds %" PRId64 " elements",
                        offset, count);
    }
    if (first < -offset || end > count - offset) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "shape %s with strides %s and offset %" PRId64 " reaches elements %" PRId64
                        " to %" PRIu64 ", outside data, which holds %" PRId64 " elements",
                        list_text(tensor->rank, tensor->shape).text,
                        list_text(tensor->rank, tensor->strides).text, offset, offset + first,
                        (uint64_t)offset + (uint64_t)end - 1, count);
    }
    tensor->data = (void *)(data->ptr + (size_t)offset * element);
    return OPD_OK;
}

/* A stride that reaches nothing may be any number; later arithmetic must not meet it. */
static opd_status settle_format(opd_tensor *tensor, opd_error *error)
{
    bool empty = opd_tensor_bytes(tensor) == 0;
    int64_t standard[OPD_MAX_RANK];

    tensor->format = opd_tensor_format(tensor);
    opd_status status =
        opd_format_strides(tensor->format, tensor->rank, tensor->shape, standard, error);
    for (int axis = 0; status == OPD_OK && axis < tensor->rank; axis++) {
        if (empty || tensor->shape[axis] == 1) {
            tensor->strides[axis] = standard[axis];
        }
    }
    return status;
}

opd_status unpack_tensor(const msgpack_object *object, enum tensor_source source, size_t max_bytes,
                         opd_tensor *tensor, opd_error *error)
{
    enum {
        DTYPE,
        SHAPE,
        FORMAT,
        STRIDES,
        OFFSET,
        DATA,
        KEYS
    };
    static const char *const keys[] = {"dtype", "shape", "format", "strides", "offset", "data"};
    const msgpack_object *field[KEYS];
    int64_t offset = 0;

    *tensor = (opd_tensor){0};
    if (!object || object->type != MSGPACK_OBJECT_MAP) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "expected a tensor, which is a map with dtype, shape and data; got %s",
                        object_text(object).text);
    }
    opd_status status = unpack_fields(object, keys, KEYS, source == TENSOR_IN_REPLY, field, error);
    if (status != OPD_OK) {
        return status;
    }
    const msgpack_object *data = field[DATA];
    if (data ? data->type != MSGPACK_OBJECT_BIN : source != TENSOR_WITHOUT_DATA) {
        return unpack_mismatch("data", "a bin", data, error);
    }
    if (field[OFFSET] && !unpack_int(field[OFFSET], &offset)) {
        return unpack_mismatch("offset", "a signed 64-bit integer", field[OFFSET], error);
    }
    if (field[OFFSET] && !field[STRIDES]) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "offset needs strides");
    }

    status = read_dtype(field[DTYPE], tensor, error);
    status = status ? status : read_shape(field[SHAPE], tensor, error);
    status = status ? status : read_format(field[FORMAT], tensor, error);
    status = status ? status : check_size(tensor, field[STRIDES] ? NULL : data, max_bytes, error);
    status = status ? status : read_strides(field[STRIDES], tensor, error);
    status = status ? status : opd_tensor_check(tensor, error);
    if (status == OPD_OK && data) {
        status = place(tensor, &data->via.bin, offset, error);
    }
    if (source == TENSOR_WITHOUT_DATA) {
        tensor->data = NULL;
    }
    return status ? status : settle_format(tensor, error);
}

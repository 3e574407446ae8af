/* The format rules. Nothing here reads an element. */
#include <opd/tensor.h>

#include "proto/util/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

opd_format opd_format_channels_last(int rank)
{
    switch (rank) {
    case 3:
        return OPD_CHANNELS_LAST_1D;
    case 4:
        return OPD_CHANNELS_LAST;
    case 5:
        return OPD_CHANNELS_LAST_3D;
    default:
        return OPD_FORMAT_NONE;
    }
}

bool opd_format_fits(opd_format format, int rank)
{
    if (format == OPD_CONTIGUOUS || format == OPD_COLUMN_MAJOR) {
        return rank >= 0 && rank <= OPD_MAX_RANK;
    }
    return format != OPD_FORMAT_NONE && format == opd_format_channels_last(rank);
}

/* The axis at this place in memory order, where place 0 is the fastest. */
static int axis_at(opd_format format, int rank, int place)
{
    if (format == OPD_CONTIGUOUS) {
        return rank - 1 - place;
    }
    if (format == OPD_COLUMN_MAJOR) {
        return place;
    }
    if (place == 0) {
        return 1;
    }
    return place == rank - 1 ? 0 : rank - place;
}

static bool is_empty(const opd_tensor *tensor)
{
    return opd_shape_count(tensor->rank, tensor->shape) == 0;
}

/* An axis of size 0 counts as 1 here, so that no product of sizes can overflow in any order. */
static opd_status check_shape(int rank, const int64_t *shape, size_t element, opd_error *error)
{
    ptrdiff_t bytes = (ptrdiff_t)element;

    if (rank < 0 || rank > OPD_MAX_RANK) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "rank %d is not between 0 and %d", rank,
                        OPD_MAX_RANK);
    }
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "shape %s has a negative size; sizes are 0 or more",
                            list_text(rank, shape).text);
        }
    }
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] > 0 && __builtin_mul_overflow(bytes, shape[axis], &bytes)) {
            return OPD_FAIL(error, OPD_TOO_LARGE, "shape %s is past the limit of %td bytes",
                            list_text(rank, shape).text, PTRDIFF_MAX);
        }
    }
    return OPD_OK;
}

static opd_status check_dtype(opd_dtype dtype, opd_error *error)
{
    if (opd_dtype_size(dtype) == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%d is not a dtype", (int)dtype);
    }
    return OPD_OK;
}

static opd_status check_format(opd_format format, int rank, const int64_t *shape, opd_error *error)
{
    if (opd_format_fits(format, rank)) {
        return OPD_OK;
    }
    opd_format last = opd_format_channels_last(rank);
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                    "format \"%s\" does not fit shape %s; the formats of rank %d are: "
                    "contiguous, column_major%s%s",
                    opd_format_name(format), list_text(rank, shape).text, rank, last ? ", " : "",
                    last ? opd_format_name(last) : "");
}

static void standard_strides(opd_format format, int rank, const int64_t *shape, int64_t *strides)
{
    int64_t stride = 1;

    for (int place = 0; place < rank; place++) {
        int axis = axis_at(format, rank, place);

        strides[axis] = stride;
        stride *= shape[axis];
    }
}

opd_status opd_format_strides(opd_format format, int rank, const int64_t *shape, int64_t *strides,
                              opd_error *error)
{
    opd_status status = check_shape(rank, shape, 1, error);

    if (status == OPD_OK) {
        status = check_format(format, rank, shape, error);
    }
    if (status == OPD_OK) {
        standard_strides(format, rank, shape, strides);
    }
    return status;
}

opd_status opd_tensor_init(opd_tensor *tensor, void *data, opd_dtype dtype, int rank,
                           const int64_t *shape, opd_format format, opd_error *error)
{
    opd_tensor made = {.data = data, .dtype = dtype, .rank = rank};
    opd_status status = check_dtype(dtype, error);

    made.format = format == OPD_FORMAT_NONE ? OPD_CONTIGUOUS : format;
    if (status == OPD_OK) {
        status = check_shape(rank, shape, opd_dtype_size(dtype), error);
    }
    if (status == OPD_OK) {
        status = opd_format_strides(made.format, rank, shape, made.strides, error);
    }
    if (status != OPD_OK) {
        return status;
    }
    for (int axis = 0; axis < rank; axis++) {
        made.shape[axis] = shape[axis];
    }
    *tensor = made; /* last, since `shape` may be the tensor's own */
    return OPD_OK;
}

static bool span_overflows(const opd_tensor *tensor)
{
    int64_t elements = 1;
    ptrdiff_t bytes;

    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t reach;

        if (__builtin_mul_overflow(tensor->shape[axis] - 1, tensor->strides[axis], &reach) ||
            reach == INT64_MIN || __builtin_add_overflow(elements, imaxabs(reach), &elements)) {
            return true;
        }
    }
    return __builtin_mul_overflow(elements, opd_dtype_size(tensor->dtype), &bytes);
}

opd_status opd_tensor_check(const opd_tensor *tensor, opd_error *error)
{
    int rank = tensor->rank;
    opd_status status = check_dtype(tensor->dtype, error);

    if (status == OPD_OK) {
        status = check_shape(rank, tensor->shape, opd_dtype_size(tensor->dtype), error);
    }
    if (status != OPD_OK) {
        return status;
    }
    if (!is_empty(tensor) && span_overflows(tensor)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "strides %s with shape %s reach outside any possible data",
                        list_text(rank, tensor->strides).text, list_text(rank, tensor->shape).text);
    }
    if (tensor->format == OPD_FORMAT_NONE || opd_tensor_is_dense(tensor, tensor->format)) {
        return OPD_OK;
    }
    int64_t expected[OPD_MAX_RANK];
    status = opd_format_strides(tensor->format, rank, tensor->shape, expected, error);
    if (status != OPD_OK) {
        return status;
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                    "strides %s do not agree with format \"%s\", in which shape %s has strides %s; "
                    "for a view, leave the format out",
                    list_text(rank, tensor->strides).text, opd_format_name(tensor->format),
                    list_text(rank, tensor->shape).text, list_text(rank, expected).text);
}

size_t opd_tensor_bytes(const opd_tensor *tensor)
{
    return (size_t)opd_shape_count(tensor->rank, tensor->shape) * opd_dtype_size(tensor->dtype);
}

void opd_tensor_span(const opd_tensor *tensor, int64_t *first, int64_t *end)
{
    *first = 0;
    *end = 0;
    if (is_empty(tensor)) {
        return;
    }
    *end = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t reach = (tensor->shape[axis] - 1) * tensor->strides[axis];

        *(reach < 0 ? first : end) += reach;
    }
}

bool opd_tensor_is_dense(const opd_tensor *tensor, opd_format format)
{
    int64_t standard[OPD_MAX_RANK] = {0};

    if (!opd_format_fits(format, tensor->rank)) {
        return false;
    }
    if (is_empty(tensor)) {
        return true;
    }
    standard_strides(format, tensor->rank, tensor->shape, standard);
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != standard[axis]) {
            return false;
        }
    }
    return true;
}

static bool has_standard_strides(const opd_tensor *tensor, opd_format format)
{
    int64_t standard[OPD_MAX_RANK];

    standard_strides(format, tensor->rank, tensor->shape, standard);
    return memcmp(standard, tensor->strides, (size_t)tensor->rank * sizeof *standard) == 0;
}

/* Whether the axes that move through memory do so in the order of `last`, with C among them. */
static bool is_channels_last_view(const opd_tensor *tensor, opd_format last)
{
    int64_t previous = 0;

    for (int place = 0; place < tensor->rank; place++) {
        int axis = axis_at(last, tensor->rank, place);

        if (tensor->shape[axis] == 1 || tensor->strides[axis] == 0) {
            if (place == 0) {
                return false;
            }
            continue;
        }
        int64_t stride = imaxabs(tensor->strides[axis]);
        if (stride <= previous) {
            return false;
        }
        previous = stride;
    }
    return true;
}

opd_format opd_tensor_format(const opd_tensor *tensor)
{
    opd_format last = opd_format_channels_last(tensor->rank);

    if (tensor->format != OPD_FORMAT_NONE) {
        return tensor->format;
    }
    if (last == OPD_FORMAT_NONE) {
        return OPD_CONTIGUOUS;
    }
    bool dense_first = opd_tensor_is_dense(tensor, OPD_CONTIGUOUS);
    bool dense_last = opd_tensor_is_dense(tensor, last);
    bool is_last = dense_last;

    if (dense_first && dense_last) {
        is_last =
            has_standard_strides(tensor, last) && !has_standard_strides(tensor, OPD_CONTIGUOUS);
    } else if (!dense_first && !dense_last) {
        is_last = is_channels_last_view(tensor, last);
    }
    return is_last ? last : OPD_CONTIGUOUS;
}

#include "daemon/engine/graph/layout.h"

#include <opd/tensor.h>
#include <stdlib.h>
#include <string.h>

struct order order_contiguous(int rank)
{
    struct order order = {{0}};

    for (int i = 0; i < rank; i++) {
        order.axes[i] = (uint8_t)i;
    }
    return order;
}

static struct order order_channels_last(int rank)
{
    struct order order = order_contiguous(rank);

    if (rank >= 3) {
        memmove(&order.axes[1], &order.axes[2], (size_t)rank - 2);
        order.axes[rank - 1] = 1;
    }
    return order;
}

struct order order_of_format(opd_format format, int rank)
{
    struct order order = order_contiguous(rank);

    if (format == OPD_COLUMN_MAJOR) {
        for (int i = 0; i < rank; i++) {
            order.axes[i] = (uint8_t)(rank - 1 - i);
        }
    } else if (format != OPD_FORMAT_NONE && format == opd_format_channels_last(rank)) {
        order = order_channels_last(rank);
    }
    return order;
}

bool order_followed(struct order order, int rank, const int64_t *shape, const int64_t *strides)
{
    int64_t outer = INT64_MAX;

    if (opd_shape_count(rank, shape) == 0) {
        return true;
    }
    for (int i = 0; i < rank; i++) {
        int axis = order.axes[i];

        if (shape[axis] > 1 && strides[axis] != 0) {
            if (llabs(strides[axis]) > outer) {
                return false;
            }
            outer = llabs(strides[axis]);
        }
    }
    return true;
}

struct order order_of_strides(int rank, const int64_t *shape, const int64_t *strides,
                              struct order fallback)
{
    struct order order = fallback;

    if (order_followed(fallback, rank, shape, strides)) {
        return fallback;
    }
    /* The axes that count trade places among themselves; the others stay where they are. */
    for (int i = 0; i < rank; i++) {
        for (int j = i + 1; j < rank; j++) {
            uint8_t a = order.axes[i];
            uint8_t b = order.axes[j];

            if (shape[a] > 1 && shape[b] > 1 && strides[a] != 0 &&
                llabs(strides[b]) > llabs(strides[a])) {
                order.axes[i] = b;
                order.axes[j] = a;
            }
        }
    }
    return order;
}

struct order order_align(struct order order, int from_rank, int rank)
{
    struct order aligned = order_contiguous(rank);
    int shift = rank - from_rank;
    int count = shift > 0 ? shift : 0;

    for (int i = 0; i < from_rank; i++) {
        if (order.axes[i] + shift >= 0) {
            aligned.axes[count++] = (uint8_t)(order.axes[i] + shift);
        }
    }
    return aligned;
}

bool order_equal(struct order a, struct order b)
{
    return memcmp(a.axes, b.axes, sizeof a.axes) == 0;
}

static void pitched_strides(struct order order, int rank, const int64_t *shape, int64_t pitch,
                            int64_t *strides)
{
    int64_t stride = 1;

    for (int i = rank; i-- > 0;) {
        int axis = order.axes[i];

        strides[axis] = stride;
        if (i == rank - 1 && pitch > 0) {
            stride = pitch;
        } else if (__builtin_mul_overflow(stride, shape[axis] ? shape[axis] : 1, &stride)) {
            stride = INT64_MAX; /* a pitch taken from another order; no tensor has this stride */
        }
    }
}

void order_strides(struct order order, int rank, const int64_t *shape, int64_t *strides)
{
    pitched_strides(order, rank, shape, 0, strides);
}

void tensor_set_format(opd_tensor *tensor, opd_format format)
{
    tensor->format = format;
    order_strides(order_of_format(format, tensor->rank), tensor->rank, tensor->shape,
                  tensor->strides);
}

opd_tensor tensor_rows(opd_tensor tensor, int64_t first, int64_t count)
{
    if (tensor.rank > 0 && tensor.data && opd_tensor_bytes(&tensor) > 0) {
        tensor.data =
            (char *)tensor.data + first * tensor.strides[0] * (int64_t)opd_dtype_size(tensor.dtype);
    }
    tensor.shape[0] = tensor.rank > 0 ? count : tensor.shape[0];
    return tensor;
}

struct need need_of(const opd_operand *operand, int rank, struct order shared, int shared_rank)
{
    struct need need = {order_contiguous(rank), (opd_density)operand->density};

    if (need.density == OPD_STRIDED || operand->layout == OPD_LAYOUT_SHARED) {
        need.order = order_align(shared, shared_rank, rank);
    } else if (operand->layout == OPD_LAYOUT_CHANNELS_LAST) {
        need.order = order_channels_last(rank);
    } else if (operand->layout == OPD_LAYOUT_COLUMN_MAJOR) {
        need.order = order_of_format(OPD_COLUMN_MAJOR, rank);
    } else if (operand->layout == OPD_LAYOUT_EXPLICIT) {
        memcpy(need.order.axes, operand->order, (size_t)rank);
    }
    return need;
}

/* The stride of the first axis that counts outside the innermost one; 0 for none, or if dense. */
static int64_t find_pitch(struct need need, const opd_value *value, const int64_t *strides)
{
    for (int i = value->rank - 1; need.density == OPD_PITCHED && i-- > 0;) {
        int axis = need.order.axes[i];

        if (value->shape[axis] > 1) {
            return strides[axis] >= value->shape[need.order.axes[value->rank - 1]] ? strides[axis]
                                                                                   : 0;
        }
    }
    return 0;
}

bool need_met(struct need need, const opd_value *value, const int64_t *strides)
{
    int64_t regular[OPD_MAX_RANK];

    if (need.density == OPD_STRIDED || opd_shape_count(value->rank, value->shape) == 0) {
        return true;
    }
    pitched_strides(need.order, value->rank, value->shape, find_pitch(need, value, strides),
                    regular);
    for (int axis = 0; axis < value->rank; axis++) {
        if (value->shape[axis] > 1 && strides[axis] != regular[axis]) {
            return false;
        }
    }
    return true;
}

void need_regular_strides(struct need need, const opd_value *value, int64_t *strides)
{
    if (need.density == OPD_STRIDED) {
        need.density = OPD_PITCHED;
        if (!need_met(need, value, strides)) {
            return;
        }
    }
    pitched_strides(need.order, value->rank, value->shape, find_pitch(need, value, strides),
                    strides);
}

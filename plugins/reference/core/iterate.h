/* Visiting tensors of any strides and dtype. Wherever a function takes a host it shares big work
 * among the pool's threads; pass NULL to stay on this thread, as within a task. */
#ifndef REFERENCE_CORE_ITERATE_H
#define REFERENCE_CORE_ITERATE_H

#include "plugins/common/element.h"
#include "plugins/common/node.h"

#define ITERATE_MAX_TENSORS 8
#define ROW_MAX 256 /* elements, so that a widened row fits on the stack */

/* ---- Indices ---- */

static inline int64_t tensor_offset(const opd_tensor *tensor, const int64_t *index)
{
    int64_t offset = 0;

    for (int axis = 0; axis < tensor->rank; axis++) {
        offset += index[axis] * tensor->strides[axis];
    }
    return offset;
}

static inline void *tensor_at(const opd_tensor *tensor, int64_t offset)
{
    return (char *)tensor->data + offset * (int64_t)opd_dtype_size(tensor->dtype);
}

/* Steps in row-major order. After the last index it returns false, and is back at the first. */
static inline bool index_next(int rank, const int64_t *shape, int64_t *index)
{
    for (int axis = rank - 1; axis >= 0; axis--) {
        if (++index[axis] < shape[axis]) {
            return true;
        }
        index[axis] = 0;
    }
    return false;
}

/* The index that is number `position` in row-major order, for a shape that is not empty. */
static inline void index_from_position(int rank, const int64_t *shape, int64_t position,
                                       int64_t *index)
{
    for (int axis = rank; axis-- > 0;) {
        index[axis] = position % shape[axis];
        position /= shape[axis];
    }
}

#define NAN_KEY INT64_MAX

/* An integer that sorts as the element does, with both zeros equal and NaN above all. */
static inline int64_t tensor_sort_key(const opd_tensor *tensor, int64_t offset)
{
    if (!dtype_is_float(tensor->dtype)) {
        return int_sort_key(tensor->dtype, tensor_get_int(tensor, offset));
    }
    double value = tensor_get(tensor, offset);
    double magnitude = fabs(value);
    int64_t bits;

    memcpy(&bits, &magnitude, sizeof bits);
    if (isnan(value)) {
        return NAN_KEY;
    }
    return value < 0 ? -bits : bits;
}

/* ---- Views ---- */

opd_tensor tensor_contiguous(void *data, opd_dtype dtype, int rank, const int64_t *shape);

/* `tensor` repeated to fill a shape to which it broadcasts. */
opd_tensor tensor_broadcast(const opd_tensor *tensor, int rank, const int64_t *shape);

/* ---- Rows ---- */

struct row {
    void *data;
    opd_dtype dtype;
    int64_t stride;
    int64_t length;
};

static inline struct row tensor_row(const opd_tensor *tensor, int axis)
{
    return (struct row){tensor->data, tensor->dtype, tensor->strides[axis], tensor->shape[axis]};
}

/* From `index` on along an axis, to its end or for ROW_MAX elements. */
static inline struct row tensor_row_at(const opd_tensor *tensor, const int64_t *index, int axis)
{
    int64_t rest = tensor->shape[axis] - index[axis];

    return (struct row){tensor_at(tensor, tensor_offset(tensor, index)), tensor->dtype,
                        tensor->strides[axis], rest < ROW_MAX ? rest : ROW_MAX};
}

/* Whole rows, converted as in element.h. */
void row_load(const struct row *row, double *values);
void row_load_ints(const struct row *row, int64_t *values);
void row_store(const struct row *row, const double *values);
void row_store_ints(const struct row *row, const int64_t *values);

/* Converts if the dtypes differ, and otherwise keeps every bit. At most ROW_MAX elements. */
void row_copy(const struct row *to, const struct row *from);

/* Of two rows of one length, which may be any. The sum of integers wraps. */
double row_dot(struct row left, struct row right);
uint64_t row_dot_ints(struct row left, struct row right);

/* ---- Loops ---- */

/* `thread` is below host->threads, and no two tasks that run at once have the same. */
typedef void range_task(void *context, int64_t begin, int64_t end, size_t thread);

/* Covers [0, count) with ranges, given roughly how many operations one item takes. In a
 * cancelled run it may leave some out. */
void parallel_for(const opd_host *host, int64_t count, double item_work, range_task *task,
                  void *context);

typedef void row_task(void *context, const struct row *rows);

/* Visits each element of tensors[0] once, in whichever order suits its strides, and with it the
 * matching elements of the others, which broadcast to its shape. The task gets one row per tensor,
 * all of one length from 1 to ROW_MAX. */
void for_each_row(const opd_host *host, const opd_tensor *const *tensors, size_t count,
                  row_task *task, void *context);

/* One view per tensor, and the index of their first element. */
typedef void part_task(void *context, const opd_tensor *parts, const int64_t *index, size_t thread);

/* For operators that act along `axes` (OPD_BIT of each). Visits each index of the other axes of
 * tensors[0], in row-major order if `host` is NULL. A part has the rank of tensors[0], its own
 * tensor's sizes on `axes`, and size 1 elsewhere. On those other axes the tensors broadcast to
 * tensors[0]. A NULL tensor gives a part whose data is NULL. */
void for_each_part(const opd_host *host, const opd_tensor *const *tensors, size_t count,
                   uint32_t axes, part_task *task, void *context);

/* Broadcasts and converts. */
void tensor_copy(const opd_host *host, const opd_tensor *to, const opd_tensor *from);

void tensor_fill(const opd_host *host, const opd_tensor *tensor, double value);

#endif

#include "plugins/reference/walk.h"

#include <stdlib.h>

/* Fewer operations than this do not pay for waking a thread. */
#define WORK_OF_SHARE 16384.0

opd_tensor tensor_contiguous(void *data, opd_dtype dtype, int rank, const int64_t *shape)
{
    opd_tensor tensor = {.data = data, .dtype = dtype, .rank = rank};
    int64_t stride = 1;

    for (int axis = rank - 1; axis >= 0; axis--) {
        tensor.shape[axis] = shape[axis];
        tensor.strides[axis] = stride;
        stride *= shape[axis];
    }
    return tensor;
}

/* Puts axes in front up to `rank`, and gives every axis of size 1 stride 0. */
static opd_tensor tensor_widen(const opd_tensor *tensor, int rank)
{
    opd_tensor wide = {.data = tensor->data, .dtype = tensor->dtype, .rank = rank};

    for (int axis = 0; axis < rank; axis++) {
        int own = axis - (rank - tensor->rank);

        wide.shape[axis] = own < 0 ? 1 : tensor->shape[own];
        wide.strides[axis] = own < 0 || tensor->shape[own] == 1 ? 0 : tensor->strides[own];
    }
    return wide;
}

opd_tensor tensor_broadcast(const opd_tensor *tensor, int rank, const int64_t *shape)
{
    opd_tensor wide = tensor_widen(tensor, rank);

    for (int axis = 0; axis < rank; axis++) {
        wide.shape[axis] = shape[axis];
    }
    return wide;
}

struct range_walk {
    int64_t count;
    int64_t shares;
    range_task *task;
    void *context;
};

static int64_t share_begin(const struct range_walk *walk, int64_t share)
{
    int64_t spare = walk->count % walk->shares;

    return walk->count / walk->shares * share + (share < spare ? share : spare);
}

static void visit_share(void *context, size_t share)
{
    const struct range_walk *walk = context;

    walk->task(walk->context, share_begin(walk, (int64_t)share),
               share_begin(walk, (int64_t)share + 1), share);
}

void walk_range(const opd_host *host, int64_t count, double item_work, range_task *task,
                void *context)
{
    double worthwhile = fmin((double)count * item_work / WORK_OF_SHARE, (double)count);
    struct range_walk walk = {count, host ? (int64_t)fmin(worthwhile, host->threads) : 1, task,
                              context};

    if (host && walk.shares > 1) {
        host->parallel(host, (size_t)walk.shares, visit_share, &walk);
    } else if (count > 0) {
        task(context, 0, count, 0);
    }
}

/* Axes of size 1 are gone, those that every tensor steps through evenly are merged, and rows lie
 * along the last one. */
struct row_walk {
    const opd_tensor *const *tensors;
    size_t count;
    int rank;
    int64_t shape[OPD_MAX_RANK];
    int64_t strides[WALK_MAX_TENSORS][OPD_MAX_RANK];
    row_task *task;
    void *context;
};

static int64_t stride_along(const opd_tensor *tensor, int axis, int rank)
{
    int own = axis - (rank - tensor->rank);

    return own < 0 || tensor->shape[own] == 1 ? 0 : tensor->strides[own];
}

/* Lists the axes longer than 1, by falling stride, and returns their number. */
static int order_axes(const opd_tensor *tensor, int *order)
{
    int count = 0;

    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] == 1) {
            continue;
        }
        int place = count++;

        while (place > 0 &&
               llabs(tensor->strides[order[place - 1]]) < llabs(tensor->strides[axis])) {
            order[place] = order[place - 1];
            place--;
        }
        order[place] = axis;
    }
    return count;
}

static void append_axis(struct row_walk *walk, int axis)
{
    int rank = walk->tensors[0]->rank;
    int64_t size = walk->tensors[0]->shape[axis];
    bool merges = walk->rank > 0;

    for (size_t i = 0; merges && i < walk->count; i++) {
        merges =
            walk->strides[i][walk->rank - 1] == size * stride_along(walk->tensors[i], axis, rank);
    }
    if (merges) {
        walk->shape[walk->rank - 1] *= size;
    } else {
        walk->shape[walk->rank++] = size;
    }
    for (size_t i = 0; i < walk->count; i++) {
        walk->strides[i][walk->rank - 1] = stride_along(walk->tensors[i], axis, rank);
    }
}

static void visit_rows(void *context, int64_t begin, int64_t end, size_t share)
{
    const struct row_walk *walk = context;
    int last = walk->rank - 1;
    int64_t index[OPD_MAX_RANK] = {0};
    struct row rows[WALK_MAX_TENSORS];

    (void)share;
    index_from_position(walk->rank, walk->shape, begin, index);
    while (begin < end) {
        int64_t length = walk->shape[last] - index[last];

        length = length < end - begin ? length : end - begin;
        length = length < ROW_MAX ? length : ROW_MAX;
        for (size_t i = 0; i < walk->count; i++) {
            int64_t offset = 0;

            for (int axis = 0; axis <= last; axis++) {
                offset += index[axis] * walk->strides[i][axis];
            }
            rows[i] = (struct row){tensor_at(walk->tensors[i], offset), walk->tensors[i]->dtype,
                                   walk->strides[i][last], length};
        }
        walk->task(walk->context, rows);
        begin += length;
        index[last] += length - 1;
        (void)index_next(walk->rank, walk->shape, index);
    }
}

void walk_rows(const opd_host *host, const opd_tensor *const *tensors, size_t count, row_task *task,
               void *context)
{
    struct row_walk walk = {
        .tensors = tensors, .count = count, .shape = {1}, .task = task, .context = context};
    int64_t elements = tensor_count(tensors[0]);
    int order[OPD_MAX_RANK];

    if (elements == 0) {
        return;
    }
    int axes = order_axes(tensors[0], order);

    for (int i = 0; i < axes; i++) {
        append_axis(&walk, order[i]);
    }
    walk.rank += walk.rank == 0;
    walk_range(host, elements, (double)count, visit_rows, &walk);
}

struct part_walk {
    opd_tensor first[WALK_MAX_TENSORS]; /* the parts at index 0 */
    size_t count;
    int rank;
    int64_t shape[OPD_MAX_RANK]; /* 1 on the axes that the parts keep */
    part_task *task;
    void *context;
};

static void visit_parts(void *context, int64_t begin, int64_t end, size_t share)
{
    const struct part_walk *walk = context;
    int64_t index[OPD_MAX_RANK] = {0};
    opd_tensor parts[WALK_MAX_TENSORS];

    memcpy(parts, walk->first, walk->count * sizeof parts[0]);
    index_from_position(walk->rank, walk->shape, begin, index);
    for (int64_t position = begin; position < end; position++) {
        for (size_t i = 0; i < walk->count; i++) {
            if (walk->first[i].data) {
                parts[i].data = tensor_at(&walk->first[i], tensor_offset(&walk->first[i], index));
            }
        }
        walk->task(walk->context, parts, index, share);
        (void)index_next(walk->rank, walk->shape, index);
    }
}

void walk_parts(const opd_host *host, const opd_tensor *const *tensors, size_t count, uint32_t axes,
                part_task *task, void *context)
{
    int rank = tensors[0]->rank;
    struct part_walk walk = {.count = count, .rank = rank, .task = task, .context = context};
    double work = 0;

    for (int axis = 0; axis < rank; axis++) {
        walk.shape[axis] = axes & OPD_BIT(axis) ? 1 : tensors[0]->shape[axis];
    }
    for (size_t i = 0; i < count; i++) {
        opd_tensor *part = &walk.first[i];

        if (!tensors[i]) {
            continue;
        }
        *part = tensor_widen(tensors[i], rank);
        for (int axis = 0; axis < rank; axis++) {
            part->shape[axis] = axes & OPD_BIT(axis) ? part->shape[axis] : 1;
        }
        if (tensor_count(part) == 0) {
            memset(part->strides, 0, sizeof part->strides); /* they may point anywhere */
        }
        work += (double)tensor_count(part);
    }
    walk_range(host, opd_shape_count(rank, walk.shape), work, visit_parts, &walk);
}

static void copy_rows(void *context, const struct row *rows)
{
    (void)context;
    row_copy(&rows[0], &rows[1]);
}

void tensor_copy(const opd_host *host, const opd_tensor *to, const opd_tensor *from)
{
    walk_rows(host, (const opd_tensor *[]){to, from}, 2, copy_rows, NULL);
}

void tensor_fill(const opd_host *host, const opd_tensor *tensor, double value)
{
    tensor_copy(host, tensor, &(opd_tensor){.data = &value, .dtype = OPD_FLOAT64});
}

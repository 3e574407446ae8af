#include "plugins/reference/core/iterate.h"

#include <stdlib.h>

/* Fewer operations than this do not pay for waking a thread. */
#define LEAST_WORK_PER_THREAD 16384.0
#define WORK_PER_PIECE 262144.0 /* between checkpoints */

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

struct range_loop {
    const opd_host *host;
    int64_t count;
    int64_t threads;
    int64_t piece;
    bool cancels;
    range_task *task;
    void *context;
};

static int64_t range_begin(const struct range_loop *loop, int64_t thread)
{
    int64_t spare = loop->count % loop->threads;

    return loop->count / loop->threads * thread + (thread < spare ? thread : spare);
}

static void visit_range(void *context, size_t thread)
{
    const struct range_loop *loop = context;
    int64_t end = range_begin(loop, (int64_t)thread + 1);

    for (int64_t begin = range_begin(loop, (int64_t)thread), next; begin < end; begin = next) {
        next = end - begin > loop->piece ? begin + loop->piece : end;
        loop->task(loop->context, begin, next, thread);
        if (next < end && !loop->host->checkpoint(loop->host) && loop->cancels) {
            return;
        }
    }
}

/* A loop whose results the kernel may go on to use as indices pauses, but always completes. */
static void run_loop(const opd_host *host, int64_t count, double item_work, bool cancels,
                     range_task *task, void *context)
{
    double worthwhile = fmin((double)count * item_work / LEAST_WORK_PER_THREAD, (double)count);
    struct range_loop loop = {host, count, 1, count, cancels, task, context};

    if (host) {
        loop.threads = (int64_t)fmax(1, fmin(worthwhile, host->threads));
        loop.piece = (int64_t)fmax(1, WORK_PER_PIECE / fmax(1, item_work));
    }
    if (host && loop.threads > 1) {
        host->parallel(host, (size_t)loop.threads, visit_range, &loop);
    } else {
        visit_range(&loop, 0);
    }
}

void parallel_for(const opd_host *host, int64_t count, double item_work, range_task *task,
                  void *context)
{
    run_loop(host, count, item_work, true, task, context);
}

/* Axes of size 1 are gone, those that every tensor steps through evenly are merged, and rows lie
 * along the last one. */
struct row_loop {
    const opd_tensor *const *tensors;
    size_t count;
    int rank;
    int64_t shape[OPD_MAX_RANK];
    int64_t strides[ITERATE_MAX_TENSORS][OPD_MAX_RANK];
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

static void append_axis(struct row_loop *loop, int axis)
{
    int rank = loop->tensors[0]->rank;
    int64_t size = loop->tensors[0]->shape[axis];
    bool merges = loop->rank > 0;

    for (size_t i = 0; merges && i < loop->count; i++) {
        merges =
            loop->strides[i][loop->rank - 1] == size * stride_along(loop->tensors[i], axis, rank);
    }
    if (merges) {
        loop->shape[loop->rank - 1] *= size;
    } else {
        loop->shape[loop->rank++] = size;
    }
    for (size_t i = 0; i < loop->count; i++) {
        loop->strides[i][loop->rank - 1] = stride_along(loop->tensors[i], axis, rank);
    }
}

static void visit_rows(void *context, int64_t begin, int64_t end, size_t thread)
{
    const struct row_loop *loop = context;
    int last = loop->rank - 1;
    int64_t index[OPD_MAX_RANK] = {0};
    struct row rows[ITERATE_MAX_TENSORS];

    (void)thread;
    index_from_position(loop->rank, loop->shape, begin, index);
    while (begin < end) {
        int64_t length = loop->shape[last] - index[last];

        length = length < end - begin ? length : end - begin;
        length = length < ROW_MAX ? length : ROW_MAX;
        for (size_t i = 0; i < loop->count; i++) {
            int64_t offset = 0;

            for (int axis = 0; axis <= last; axis++) {
                offset += index[axis] * loop->strides[i][axis];
            }
            rows[i] = (struct row){tensor_at(loop->tensors[i], offset), loop->tensors[i]->dtype,
                                   loop->strides[i][last], length};
        }
        loop->task(loop->context, rows);
        begin += length;
        index[last] += length - 1;
        (void)index_next(loop->rank, loop->shape, index);
    }
}

void for_each_row(const opd_host *host, const opd_tensor *const *tensors, size_t count,
                  row_task *task, void *context)
{
    struct row_loop loop = {
        .tensors = tensors, .count = count, .shape = {1}, .task = task, .context = context};
    int64_t elements = tensor_count(tensors[0]);
    int order[OPD_MAX_RANK];

    if (elements == 0) {
        return;
    }
    int axes = order_axes(tensors[0], order);

    for (int i = 0; i < axes; i++) {
        append_axis(&loop, order[i]);
    }
    loop.rank += loop.rank == 0;
    run_loop(host, elements, (double)count, false, visit_rows, &loop);
}

struct part_loop {
    opd_tensor first[ITERATE_MAX_TENSORS]; /* the parts at index 0 */
    size_t count;
    int rank;
    int64_t shape[OPD_MAX_RANK]; /* 1 on the axes that the parts keep */
    part_task *task;
    void *context;
};

static void visit_parts(void *context, int64_t begin, int64_t end, size_t thread)
{
    const struct part_loop *loop = context;
    int64_t index[OPD_MAX_RANK] = {0};
    opd_tensor parts[ITERATE_MAX_TENSORS];

    memcpy(parts, loop->first, loop->count * sizeof parts[0]);
    index_from_position(loop->rank, loop->shape, begin, index);
    for (int64_t position = begin; position < end; position++) {
        for (size_t i = 0; i < loop->count; i++) {
            if (loop->first[i].data) {
                parts[i].data = tensor_at(&loop->first[i], tensor_offset(&loop->first[i], index));
            }
        }
        loop->task(loop->context, parts, index, thread);
        (void)index_next(loop->rank, loop->shape, index);
    }
}

void for_each_part(const opd_host *host, const opd_tensor *const *tensors, size_t count,
                   uint32_t axes, part_task *task, void *context)
{
    int rank = tensors[0]->rank;
    struct part_loop loop = {.count = count, .rank = rank, .task = task, .context = context};
    double work = 0;

    for (int axis = 0; axis < rank; axis++) {
        loop.shape[axis] = axes & OPD_BIT(axis) ? 1 : tensors[0]->shape[axis];
    }
    for (size_t i = 0; i < count; i++) {
        opd_tensor *part = &loop.first[i];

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
    run_loop(host, opd_shape_count(rank, loop.shape), work, false, visit_parts, &loop);
}

static void copy_rows(void *context, const struct row *rows)
{
    (void)context;
    row_copy(&rows[0], &rows[1]);
}

void tensor_copy(const opd_host *host, const opd_tensor *to, const opd_tensor *from)
{
    for_each_row(host, (const opd_tensor *[]){to, from}, 2, copy_rows, NULL);
}

void tensor_fill(const opd_host *host, const opd_tensor *tensor, double value)
{
    tensor_copy(host, tensor, &(opd_tensor){.data = &value, .dtype = OPD_FLOAT64});
}

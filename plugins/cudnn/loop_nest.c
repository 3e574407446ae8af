#include "plugins/cudnn/walk.h"

#include <stdlib.h>
#include <string.h>

struct operand operand_of(const opd_tensor *tensor)
{
    if (!tensor) {
        return (struct operand){0};
    }
    return (struct operand){tensor->data, tensor->dtype, (uint32_t)opd_dtype_size(tensor->dtype)};
}

static int64_t broadcast_stride(const opd_tensor *tensor, int axis, int rank)
{
    int own = tensor ? axis - (rank - tensor->rank) : -1;

    return own >= 0 && tensor->shape[own] > 1 ? tensor->strides[own] : 0;
}

static bool continues(const struct walk *walk, const int64_t *strides, int64_t size)
{
    int last = walk->rank - 1;
    bool same = last >= 0 && size * walk->sizes[last] <= INT32_MAX;

    for (int i = 0; same && i < OPERAND_COUNT; i++) {
        same = strides[i] == walk->strides[last][i] * walk->sizes[last];
    }
    return same;
}

static int fastest_axis(const opd_tensor *tensor, uint32_t axes)
{
    int fastest = -1;

    for (int axis = tensor->rank; axis-- > 0;) {
        if ((axes & OPD_BIT(axis)) && tensor->shape[axis] > 1 &&
            (fastest < 0 || llabs(tensor->strides[axis]) < llabs(tensor->strides[fastest]))) {
            fastest = axis;
        }
    }
    return fastest;
}

uint64_t walk_init(struct walk *walk, const opd_tensor *const tensors[OPERAND_COUNT], int lead,
                   uint32_t axes)
{
    const opd_tensor *leader = tensors[lead];

    *walk = (struct walk){.sizes = {1, 1}};
    for (int axis; (axis = fastest_axis(leader, axes)) >= 0; axes &= ~OPD_BIT(axis)) {
        int64_t strides[OPERAND_COUNT];

        for (int i = 0; i < OPERAND_COUNT; i++) {
            strides[i] = broadcast_stride(tensors[i], axis, leader->rank);
        }
        if (continues(walk, strides, leader->shape[axis])) {
            walk->sizes[walk->rank - 1] *= (uint32_t)leader->shape[axis];
        } else {
            memcpy(walk->strides[walk->rank], strides, sizeof strides);
            walk->sizes[walk->rank++] = (uint32_t)leader->shape[axis];
        }
    }
    return walk_count(walk);
}

void walk_group(struct walk *walk, int axis, uint32_t group)
{
    walk->sizes[axis] = (walk->sizes[axis] + group - 1) / group;
    for (int i = 0; i < OPERAND_COUNT; i++) {
        walk->strides[axis][i] *= group;
    }
}

uint64_t walk_count(const struct walk *walk)
{
    uint64_t count = 1;

    for (int axis = 0; axis < walk->rank; axis++) {
        count *= walk->sizes[axis];
    }
    return count;
}

opd_tensor tensor_along(void *data, int64_t count, int axis, int rank)
{
    opd_tensor tensor = {.data = data, .dtype = OPD_FLOAT32, .rank = rank - axis};

    for (int i = 0; i < tensor.rank; i++) {
        tensor.shape[i] = i == 0 ? count : 1;
        tensor.strides[i] = 1;
    }
    return tensor;
}

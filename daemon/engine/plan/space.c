#include "daemon/engine/plan/space.h"

#include <string.h>

void canonical_strides(const opd_value *value, const int64_t *strides, int64_t *canonical)
{
    bool empty = opd_shape_count(value->rank, value->shape) == 0;

    for (int axis = 0; axis < OPD_MAX_RANK; axis++) {
        canonical[axis] =
            !empty && axis < value->rank && value->shape[axis] > 1 ? strides[axis] : 0;
    }
}

int space_place(struct space *space, const struct value *value, const int64_t *strides,
                unsigned storage)
{
    const opd_value *base = &value->base;
    struct placements *known = &space->placements[value->id];
    struct placement placement = {.storage = storage, .from = -1};

    canonical_strides(base, strides, placement.strides);
    for (int i = 0; i < known->count; i++) {
        if (known->items[i].storage == storage &&
            memcmp(known->items[i].strides, placement.strides, sizeof placement.strides) == 0) {
            return i;
        }
    }
    if (known->count == MAX_PLACEMENTS) {
        return -1;
    }
    struct order order =
        order_of_strides(base->rank, base->shape, strides, order_contiguous(base->rank));
    placement.dense = need_met((struct need){order, OPD_DENSE}, base, strides);

    if (!POOL_APPEND(space->pool, known->items, known->count, placement)) {
        space->out_of_memory = true;
        return -1;
    }
    known->wide |= storage & STORAGE_NARROW ? 0 : placement_bit(known->count - 1);
    return known->count - 1;
}

int space_place_dense(struct space *space, const struct value *value, struct order order,
                      unsigned storage)
{
    int64_t strides[OPD_MAX_RANK];

    order_strides(order, value->base.rank, value->base.shape, strides);
    return space_place(space, value, strides, storage);
}

struct order problem_order(const struct plan_problem *problem, int rank)
{
    return order_of_format(problem->formats[rank], rank);
}

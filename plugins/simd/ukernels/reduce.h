/* Sums and extremes of floats that lie in a row. */
#ifndef SIMD_FOLD_H
#define SIMD_FOLD_H

#include "plugins/simd/sweep.h"

#include <math.h>

enum fold {
    FOLD_SUM,
    FOLD_MAX, /* NaN if any is */
    FOLD_MIN,
    FOLD_SQUARES,
};

INLINE vec fold_start(enum fold fold)
{
    return vec_splat(fold == FOLD_MAX ? -INFINITY : fold == FOLD_MIN ? INFINITY : 0);
}

/* The fold that joins partial results. */
INLINE enum fold fold_of_parts(enum fold fold)
{
    return fold == FOLD_SQUARES ? FOLD_SUM : fold;
}

INLINE vec fold_step(enum fold fold, vec a, vec b)
{
    if (fold == FOLD_SQUARES) {
        return vec_fma(b, b, a);
    }
    return fold == FOLD_SUM ? a + b : fold == FOLD_MAX ? vec_max(a, b) : vec_min(a, b);
}

INLINE float fold_lanes(enum fold fold, vec x)
{
    UNROLL
    for (int width = LANES / 2; width > 0; width /= 2) {
        x = fold_step(fold, x, vec_swap(x, width));
    }
    return x[0];
}

INLINE float fold_row_as(enum fold fold, bool narrow, const void *row, int64_t length)
{
    vec even = fold_start(fold);
    vec odd = even;
    int64_t i = 0;

    for (; i + 2 * LANES <= length; i += 2 * LANES) {
        even = fold_step(fold, even, vec_load_as(narrow, row, i));
        odd = fold_step(fold, odd, vec_load_as(narrow, row, i + LANES));
    }
    for (; i < length; i += LANES) {
        even = fold_step(fold, even,
                         vec_first(vec_load_as(narrow, row, i), length - i, fold_start(fold)));
    }
    return fold_lanes(fold_of_parts(fold), fold_step(fold_of_parts(fold), even, odd));
}

INLINE float fold_row(enum fold fold, const float *row, int64_t length)
{
    return fold_row_as(fold, false, row, length);
}

/* Sums of distances from a point near the mean, which do not cancel when the mean is large. */
struct moments {
    float centre;
    float sum;
    float squares;
};

INLINE struct moments moments_about(float centre, const float *row, int64_t length)
{
    vec sum = vec_zero();
    vec squares = vec_zero();
    vec more_squares = vec_zero();
    int64_t i = 0;

    for (; i + 2 * LANES <= length; i += 2 * LANES) {
        vec even = vec_load(row + i) - centre;
        vec odd = vec_load(row + i + LANES) - centre;

        sum += even + odd;
        squares = vec_fma(even, even, squares);
        more_squares = vec_fma(odd, odd, more_squares);
    }
    for (; i < length; i += LANES) {
        vec distance = vec_first(vec_load(row + i) - centre, length - i, vec_zero());

        sum += distance;
        squares = vec_fma(distance, distance, squares);
    }
    return (struct moments){centre, fold_lanes(FOLD_SUM, sum),
                            fold_lanes(FOLD_SUM, squares + more_squares)};
}

INLINE struct moments moments_of(const float *row, int64_t length)
{
    return moments_about(fold_row(FOLD_SUM, row, length) / (float)length, row, length);
}

/* A tensor seen as [outer, length, inner] in memory, where `length` spans the axes that a kernel
 * folds. It is made of rows if `inner` is 1. */
struct slabs {
    int64_t outer;
    int64_t length;
    int64_t inner;
};

/* For input 0, which is not empty. False if the axes lie apart, or if there may be gaps anywhere
 * but after each row. */
static inline bool slabs_read(struct slabs *slabs, const opd_call *call, uint32_t axes)
{
    const opd_value *input = call->region->inputs[0];
    bool apart = false;

    *slabs = (struct slabs){1, 1, 1};
    for (int place = 0; place < input->rank; place++) {
        int axis = call_axis_at(call, place);
        int64_t size = input->shape[axis];

        if (axes & OPD_BIT(axis)) {
            apart |= size > 1 && slabs->inner > 1;
            slabs->length *= size;
        } else {
            *(slabs->length > 1 ? &slabs->inner : &slabs->outer) *= size;
        }
    }
    if (call->signature->inputs[0].density == OPD_DENSE) {
        return !apart;
    }
    return !apart && slabs->inner == 1 && input->rank > 0 &&
           slabs->length == input->shape[call_axis_at(call, input->rank - 1)];
}

/* From one slab to the next, in input 0 or a tensor of its shape and layout. */
static inline int64_t slabs_pitch(const struct slabs *slabs, const opd_call *call,
                                  const opd_tensor *tensor)
{
    bool dense = call->signature->inputs[0].density == OPD_DENSE || tensor->rank < 2;

    return dense ? slabs->length * slabs->inner
                 : tensor->strides[call_axis_at(call, tensor->rank - 2)];
}

/* For a kernel over slabs, whose other inputs are dense. */
/* clang-format off */
#define SLAB_SIGNATURES \
    {INPUTS(ROWS_WITH(OPD_OPERAND_IN_PLACE), DENSE), OUTPUTS(ROWS)}, \
    {INPUTS(DENSE_WITH(OPD_OPERAND_IN_PLACE), DENSE), OUTPUTS(DENSE)}
#define CHANNEL_SLAB_SIGNATURE {INPUTS(PIXELS_WITH(OPD_OPERAND_IN_PLACE), DENSE), OUTPUTS(PIXELS)}
/* clang-format on */

#endif

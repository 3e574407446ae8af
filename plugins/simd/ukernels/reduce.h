/* Sums and extremes of floats that lie in a row. */
#ifndef SIMD_UKERNELS_REDUCE_H
#define SIMD_UKERNELS_REDUCE_H

#include "plugins/simd/isa/element.h"

#include <math.h>

enum reduce_op {
    REDUCE_SUM,
    REDUCE_MAX, /* NaN if any is */
    REDUCE_MIN,
    REDUCE_SQUARES,
};

INLINE vec reduce_start(enum reduce_op op)
{
    return vec_splat(op == REDUCE_MAX ? -INFINITY : op == REDUCE_MIN ? INFINITY : 0);
}

/* The operation that joins partial results. */
INLINE enum reduce_op reduce_op_of_parts(enum reduce_op op)
{
    return op == REDUCE_SQUARES ? REDUCE_SUM : op;
}

INLINE vec reduce_step(enum reduce_op op, vec a, vec b)
{
    if (op == REDUCE_SQUARES) {
        return vec_fma(b, b, a);
    }
    return op == REDUCE_SUM ? a + b : op == REDUCE_MAX ? vec_max(a, b) : vec_min(a, b);
}

INLINE float reduce_lanes(enum reduce_op op, vec x)
{
    UNROLL
    for (int width = LANES / 2; width > 0; width /= 2) {
        x = reduce_step(op, x, vec_swap(x, width));
    }
    return x[0];
}

INLINE float reduce_row_as(enum reduce_op op, bool narrow, const void *row, int64_t length)
{
    vec even = reduce_start(op);
    vec odd = even;
    int64_t i = 0;

    for (; i + 2 * LANES <= length; i += 2 * LANES) {
        even = reduce_step(op, even, vec_load_as(narrow, row, i));
        odd = reduce_step(op, odd, vec_load_as(narrow, row, i + LANES));
    }
    for (; i < length; i += LANES) {
        even = reduce_step(op, even,
                           vec_first(vec_load_as(narrow, row, i), length - i, reduce_start(op)));
    }
    return reduce_lanes(reduce_op_of_parts(op), reduce_step(reduce_op_of_parts(op), even, odd));
}

INLINE float reduce_row(enum reduce_op op, const float *row, int64_t length)
{
    return reduce_row_as(op, false, row, length);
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
    return (struct moments){centre, reduce_lanes(REDUCE_SUM, sum),
                            reduce_lanes(REDUCE_SUM, squares + more_squares)};
}

INLINE struct moments moments_of(const float *row, int64_t length)
{
    return moments_about(reduce_row(REDUCE_SUM, row, length) / (float)length, row, length);
}

#endif

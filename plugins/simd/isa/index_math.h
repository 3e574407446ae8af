/* Index arithmetic for blocking. Divisors are positive. */
#ifndef SIMD_ISA_INDEX_MATH_H
#define SIMD_ISA_INDEX_MATH_H

#include <stdint.h>

static inline int64_t least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t most(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline int64_t within(int64_t value, int64_t low, int64_t high)
{
    return least(most(value, low), high);
}

static inline int64_t divide_up(int64_t value, int64_t step)
{
    return (value + step - 1) / step;
}

static inline int64_t round_up(int64_t value, int64_t step)
{
    return divide_up(value, step) * step;
}

/* Where part `index` starts when `total` is cut into `parts` that differ by at most one. */
static inline int64_t part_start(int64_t total, int64_t parts, int64_t index)
{
    return total / parts * index + total % parts * index / parts;
}

#endif

/* Scalar arithmetic that is defined for all operands: integers wrap, and NaN propagates. */
#ifndef REFERENCE_CORE_SCALAR_H
#define REFERENCE_CORE_SCALAR_H

#include <math.h>
#include <stdint.h>

static inline int64_t wrapping_add(int64_t x, int64_t y)
{
    return (int64_t)((uint64_t)x + (uint64_t)y);
}

static inline int64_t wrapping_subtract(int64_t x, int64_t y)
{
    return (int64_t)((uint64_t)x - (uint64_t)y);
}

static inline int64_t wrapping_multiply(int64_t x, int64_t y)
{
    return (int64_t)((uint64_t)x * (uint64_t)y);
}

static inline int64_t wrapping_absolute(int64_t x)
{
    return x < 0 ? wrapping_subtract(0, x) : x;
}

/* For sizes, which are not negative. The host refuses an output that has saturated. */
static inline int64_t saturating_add(int64_t x, int64_t y)
{
    return x > INT64_MAX - y ? INT64_MAX : x + y;
}

static inline int64_t saturating_multiply(int64_t x, int64_t y)
{
    return y > 0 && x > INT64_MAX / y ? INT64_MAX : x * y;
}

static inline int64_t int_maximum(int64_t x, int64_t y)
{
    return x > y ? x : y;
}

static inline int64_t int_minimum(int64_t x, int64_t y)
{
    return x < y ? x : y;
}

static inline int64_t int_clamp(int64_t x, int64_t least, int64_t most)
{
    return int_minimum(int_maximum(x, least), most);
}

static inline double real_maximum(double x, double y)
{
    return x >= y || isnan(x) ? x : y;
}

static inline double real_minimum(double x, double y)
{
    return x <= y || isnan(x) ? x : y;
}

static inline double real_clamp(double x, double least, double most)
{
    return real_minimum(real_maximum(x, least), most);
}

/* log(exp(x) + exp(y)), without overflow. */
static inline double real_log_add(double x, double y)
{
    return x == y ? x + M_LN2 : real_maximum(x, y) + log1p(exp(-fabs(x - y)));
}

#endif

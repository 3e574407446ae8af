/* Four floats, which every CPU with vectors has, for the kernels that are bound by memory. */
#ifndef XNNPACK_VEC4_H
#define XNNPACK_VEC4_H

#include <opd/plugin.h>
#include <string.h>

typedef float vec4 __attribute__((vector_size(16)));
typedef int32_t vec4_mask __attribute__((vector_size(16)));

/* Fewer elements are not worth a second thread. */
#define QUAD_GRAIN 8192

static inline vec4 vec4_splat(float x)
{
    return (vec4){x, x, x, x};
}

static inline vec4 vec4_load(const float *from)
{
    vec4 value;

    memcpy(&value, from, sizeof value);
    return value;
}

/* The first `count` lanes and zeros, or all four. */
static inline vec4 vec4_load_up_to(const float *from, int64_t count)
{
    if (count >= 4) {
        return vec4_load(from);
    }
    return (vec4){from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

/* Stores the first `count` lanes, or all four. */
static inline void vec4_store(float *to, vec4 value, int64_t count)
{
    if (count >= 4) {
        memcpy(to, &value, sizeof value);
        return;
    }
    for (int64_t lane = 0; lane < count; lane++) {
        to[lane] = value[lane];
    }
}

static inline vec4 vec4_select(vec4_mask mask, vec4 yes, vec4 no)
{
    return (vec4)((mask & (vec4_mask)yes) | (~mask & (vec4_mask)no));
}

/* NaN stays NaN. */
static inline vec4 vec4_clamp(vec4 x, vec4 low, vec4 high)
{
    x = vec4_select(x < low, low, x);
    return vec4_select(x > high, high, x);
}

/* NaN if either is: a mask of all ones is one. */
static inline vec4 vec4_max(vec4 a, vec4 b)
{
    vec4_mask b_is_nan = ~(b <= vec4_splat(__builtin_inff()));

    return (vec4)((vec4_mask)vec4_select(b > a, b, a) | b_is_nan);
}

/* How many tasks share work on this many elements. */
static inline size_t vec4_tasks(const opd_host *host, double elements)
{
    return elements < 2 * QUAD_GRAIN ? 1 : host->threads;
}

#endif

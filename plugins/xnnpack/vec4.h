/* Four floats, which every CPU with vectors has, for the kernels that are bound by memory. */
#ifndef XNNPACK_QUAD_H
#define XNNPACK_QUAD_H

#include <opd/plugin.h>
#include <string.h>

typedef float quad __attribute__((vector_size(16)));
typedef int32_t quad_mask __attribute__((vector_size(16)));

/* Fewer elements are not worth a second thread. */
#define QUAD_GRAIN 8192

static inline quad quad_splat(float x)
{
    return (quad){x, x, x, x};
}

static inline quad quad_load(const float *from)
{
    quad value;

    memcpy(&value, from, sizeof value);
    return value;
}

/* Stores the first `count` lanes, or all four. */
static inline void quad_store(float *to, quad value, int64_t count)
{
    if (count >= 4) {
        memcpy(to, &value, sizeof value);
        return;
    }
    for (int64_t lane = 0; lane < count; lane++) {
        to[lane] = value[lane];
    }
}

static inline quad quad_select(quad_mask mask, quad yes, quad no)
{
    return (quad)((mask & (quad_mask)yes) | (~mask & (quad_mask)no));
}

/* NaN stays NaN. */
static inline quad quad_clamp(quad x, quad low, quad high)
{
    x = quad_select(x < low, low, x);
    return quad_select(x > high, high, x);
}

/* NaN if either is: a mask of all ones is one. */
static inline quad quad_max(quad a, quad b)
{
    quad_mask b_is_nan = ~(b <= quad_splat(__builtin_inff()));

    return (quad)((quad_mask)quad_select(b > a, b, a) | b_is_nan);
}

/* How many tasks share work on this many elements. */
static inline size_t quad_tasks(const opd_host *host, double elements)
{
    return elements < 2 * QUAD_GRAIN ? 1 : host->threads;
}

#endif

/* Positions in the windows of convolutions and pools, which are all seen as 3-D. */
#ifndef SIMD_CORE_WINDOW_H
#define SIMD_CORE_WINDOW_H

#include "plugins/common/window.h"

enum {
    DEPTH,
    HEIGHT,
    WIDTH,
    AXES
};

/* Where `tap` of output position `at` lies in the input; perhaps outside it. */
static inline int64_t tap_position(const struct window *window, int axis, int64_t at, int64_t tap)
{
    return at * window->stride[axis] + tap * window->dilation[axis] - window->pad_begin[axis];
}

static inline bool is_inside(int64_t position, int64_t size)
{
    return (uint64_t)position < (uint64_t)size;
}

#endif

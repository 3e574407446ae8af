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

/* A phase of a ConvTranspose is the output positions that, with the padding, leave one remainder by
 * the stride. Along one axis, the taps first + i * step, for i below count, reach it. */
struct phase_taps {
    int64_t first;
    int64_t step;
    int64_t count;
};

static inline struct phase_taps phase_taps_find(const struct window *window, int axis,
                                                int64_t remainder)
{
    struct phase_taps taps = {.step = 1};

    for (int64_t tap = 0; tap < window->kernel[axis]; tap++) {
        if (tap * window->dilation[axis] % window->stride[axis] == remainder) {
            taps.first = taps.count == 0 ? tap : taps.first;
            taps.step = taps.count == 1 ? tap - taps.first : taps.step;
            taps.count++;
        }
    }
    return taps;
}

#endif

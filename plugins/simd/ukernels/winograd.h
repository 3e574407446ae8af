/* The transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3), along vectors of channels. `size` is
 * the side of an output tile. An input tile is size + 2 pixels on a side, and each of its points
 * has a plane of its own in the transformed data, `plane` numbers after the one before. */
#ifndef SIMD_UKERNELS_WINOGRAD_H
#define SIMD_UKERNELS_WINOGRAD_H

#include "plugins/simd/ukernels/epilogue.h"

#define MOST_SIZE 4
#define MOST_SPAN (MOST_SIZE + 2)
#define MOST_TILE_CHANNELS 128 /* in one call of transform_output */

struct input_tile {
    const element *pixels[MOST_SPAN * MOST_SPAN]; /* row by row */
    int64_t channels;
    int64_t height; /* of its output tile */
    int64_t width;
};

/* An output tile, cut off at the image's border. Pixels are target.pitch apart within a row. */
struct output_tile {
    struct epilogue_target target;
    int64_t row_pitch;
    int64_t residual_row_pitch;
    int64_t height;
    int64_t width;
};

/* Whether transformed inputs and weights are elements. The larger tile would magnify their rounding
 * tenfold, so it keeps them as floats. */
static inline bool is_narrow_tile(int64_t size)
{
    return BFLOAT16 && size == 2;
}

/* The point whose plane adds to every output alike, and so can carry the bias. */
static inline int64_t bias_point(int64_t size)
{
    return size + 3;
}

/* From nine runs of `width` floats, a whole number of vectors. */
#define transform_weights LEVEL(transform_weights)
void transform_weights(int64_t size, const float *taps, int64_t width, float *to, int64_t plane);

/* Writes whole vectors, and returns the sum of the inputs' squares. The next tile, which it
 * prefetches, lies `next` elements further on. */
#define transform_input LEVEL(transform_input)
float transform_input(int64_t size, const element *const *pixels, int64_t next, int64_t channels,
                      void *to, int64_t plane);

#define transform_output LEVEL(transform_output)
void transform_output(int64_t size, const float *from, int64_t plane, int64_t channels,
                      const struct epilogue *epilogue, const struct output_tile *tile);

/* Takes plain sums through the epilogue. Each of MOST_SIZE by MOST_SIZE pixels has room for
 * MOST_TILE_CHANNELS of them. */
#define TILE_SUMS (MOST_SIZE * MOST_SIZE * MOST_TILE_CHANNELS)
#define tile_finish LEVEL(tile_finish)
void tile_finish(float *sums, int64_t channels, const struct epilogue *epilogue,
                 const struct output_tile *tile);

#endif

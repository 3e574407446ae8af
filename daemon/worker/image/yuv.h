/* Raw video frames to red, green and blue. Any thread may call. */
#ifndef IMAGE_YUV_H
#define IMAGE_YUV_H

#include "daemon/worker/image/raster.h"
#include "daemon/worker/image/taps.h"

/* The frame's luma as three equal channels. It stands for the frame while a part is chosen. */
struct raster yuv_luma(const struct picture *frame);

/* Chroma comes in pairs of columns, so a part may need one more on its left. */
static inline size_t yuv_converted_bytes(struct raster part)
{
    return raster_bytes(part) + 3 * (size_t)part.size[AXIS_Y];
}

/* Converts `part`, a crop of yuv_luma(), into `memory`. With taps for `count` rows, it leaves out
 * the rows that have no weight in any. The whole frame's result starts at `memory`. */
struct raster yuv_convert(const struct picture *frame, struct raster part, uint8_t *memory,
                          const struct resize_tap *taps, int64_t count, uint64_t cpu_features);

#endif

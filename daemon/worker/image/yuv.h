/* Raw video frames to red, green and blue. Any thread may call. */
#ifndef IMAGE_YUV_H
#define IMAGE_YUV_H

#include "daemon/worker/image/raster.h"
#include "daemon/worker/image/taps.h"

/* The frame's luma as three equal channels. It stands for the frame while a part is chosen. */
struct raster yuv_luma(const struct picture *frame);

/* Converts `part`, a crop of yuv_luma(), into new memory, which is returned for memory_free(), and
 * makes `part` the result. NULL if memory is short. With taps for `count` rows, it leaves out the
 * rows that none of them reads. */
uint8_t *yuv_convert(const struct picture *frame, struct raster *part,
                     const struct resize_tap *taps, int64_t count, uint64_t cpu_features);

#endif

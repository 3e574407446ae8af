/* The weights that resize one axis. With antialiasing they are Pillow's to the last bit, and
 * without it they are OpenCV's. */
#ifndef IMAGE_TAPS_H
#define IMAGE_TAPS_H

#include "proto/messages/preprocess.h"

enum {
    TAPS_FRACTION_BITS = 22
};

/* One output pixel is a weighted sum of `count` input pixels, from `first` on. */
struct resize_tap {
    int32_t first; /* counted from taps.start */
    int32_t count;
    const int32_t *weights;
};

struct resize_taps {
    struct resize_tap *items; /* by output pixel; NULL if the size stays as it is */
    int32_t *weights;
    int64_t start; /* the input pixels that are read */
    int64_t size;
};

/* For pixels `start` to `start + count` of an axis that goes from `from` pixels to `to`. Call
 * taps_fini() whatever the result. */
opd_status taps_init(struct resize_taps *taps, const struct preprocess *preprocess, int64_t from,
                     int64_t to, int64_t start, int64_t count, opd_error *error);
void taps_fini(struct resize_taps *taps);

#endif

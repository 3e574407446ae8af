/* Resizes 8-bit pixels on the calling thread. */
#ifndef IMAGE_RESIZE_H
#define IMAGE_RESIZE_H

#include "daemon/worker/image/decode.h"
#include "proto/messages/preprocess.h"

struct image_resize {
    const struct preprocess *preprocess;
    uint64_t cpu_features;
    struct raster from;           /* red, green and blue, if `to` is to be its grey */
    const struct picture *frame;  /* if `from` is a crop of its yuv_luma(); else NULL */
    struct jpeg_decoder *decoder; /* if `from` has no data, but only a whole file's size */
    int64_t size[2];              /* of the whole result */
    int64_t start[2];             /* of the part of it that goes to `to` */
    struct raster to;
};

/* The result does not depend on how the whole is cut into parts. */
opd_status resize_run(const struct image_resize *resize, opd_error *error);

#endif

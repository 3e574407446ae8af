/* Image files to grey or to red, green and blue, as stored. Any thread may call. */
#ifndef IMAGE_DECODE_H
#define IMAGE_DECODE_H

#include <opd/plugin.h>

#include "daemon/worker/image/raster.h"

/* The picture's header has passed the limits, and a file that belies it fails. `raster` starts
 * zeroed, and its data is for memory_free() whatever the result. `host` has threads to share
 * the work among, or is NULL. */
opd_status decode_jpeg(const opd_host *host, const struct picture *picture, struct raster *raster,
                       opd_error *error);

/* `background` is the red, green and blue behind what is transparent. */
opd_status decode_png(const struct picture *picture, const uint8_t *background,
                      struct raster *raster, opd_error *error);
opd_status decode_webp(const struct picture *picture, const uint8_t *background,
                       struct raster *raster, opd_error *error);

#endif

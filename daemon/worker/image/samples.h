/* From a request's picture to its samples in a batch, in two steps on the host's threads. The first
 * decodes and resizes, and may fail; it comes before batches are formed, so a bad file fails alone.
 * The second cannot fail, and writes straight into the batch. */
#ifndef IMAGE_SAMPLES_H
#define IMAGE_SAMPLES_H

#include <opd/plugin.h>
#include <stdatomic.h>

#include "daemon/worker/image/raster.h"
#include "proto/messages/preprocess.h"

/* Of one part of a picture. The owner sets the first three members, and zeroes the rest. */
struct image_samples {
    const struct picture *picture;
    const struct preprocess *preprocess;
    bool keeps_source; /* its file stays decoded until samples_fini() */
    opd_error error;   /* whose status tells whether they were made */

    struct raster decoded;
    uint8_t *resized; /* what is left of each sample's picture after cropping, in slots */
    size_t slot_bytes;
    int64_t channels;
    bool reversed; /* its channels are in the other order than the model's */
    atomic_bool out_of_memory;
};

/* Makes the first few of them, or sets their errors, and returns how many. Files are decoded side
 * by side while that takes at most `budget` bytes, and one that needs more by itself is too large.
 */
size_t samples_make(const opd_host *host, struct image_samples *const *all, size_t count,
                    size_t budget);
void samples_fini(struct image_samples *samples);

/* A sample's own pixels before resizing, as red, green and blue, or as grey. A file is decoded
 * again for this, and kept until samples_close_source() or samples_fini(). */
opd_status samples_open_source(struct image_samples *samples, int64_t sample, struct raster *raster,
                               opd_error *error);
void samples_close_source(struct image_samples *samples);

/* The whole file that `keeps_source` has kept, as `pixels` describe one. False if there is none. */
bool samples_kept_source(const struct image_samples *samples, opd_tensor *pixels);

/* Fills `to`, which has the model's axes and any strides, with samples from `first` on. */
void samples_write(const opd_host *host, const struct image_samples *samples, int64_t first,
                   const opd_tensor *to);

/* Adds one item of `info.transforms` for each sample to the open array. */
void samples_pack_transforms(const struct image_samples *samples, const char *input,
                             struct pack *pack);

#endif

/* Convolutions, pools and matrix products, with what may follow them. */
#ifndef CHECK_LAYER_GENERATORS_H
#define CHECK_LAYER_GENERATORS_H

#include "daemon/check/sample_builder.h"

/* Ends with a zeroed entry. */
extern const struct generator layer_generators[];

/* An input of `channels`, with `axes` spatial sizes from `least` to `most`. */
struct value *image(struct sample *sample, int axes, int64_t channels, int64_t least, int64_t most);

/* A Conv that is square, and padded to keep the size at stride 1. */
struct value *convolution(struct sample *sample, struct value *x, int64_t channels, int64_t kernel,
                          int64_t stride, int64_t groups);

#endif

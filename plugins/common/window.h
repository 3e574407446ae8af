/* The geometry of convolution and pooling, read from a node in one place for every plugin. */
#ifndef COMMON_WINDOW_H
#define COMMON_WINDOW_H

#include <opd/plugin.h>

#define WINDOW_MAX_RANK (OPD_MAX_RANK - 2)

/* Tap k of output position o lies at input position o * stride + k * dilation - pad_begin. For
 * ConvTranspose the roles are swapped, and its pads may be negative. */
struct window {
    int rank; /* spatial axes */
    int64_t groups;
    int64_t input_channels; /* of all groups */
    int64_t output_channels;
    int64_t input[WINDOW_MAX_RANK];
    int64_t output[WINDOW_MAX_RANK];
    int64_t kernel[WINDOW_MAX_RANK];
    int64_t stride[WINDOW_MAX_RANK];
    int64_t dilation[WINDOW_MAX_RANK];
    int64_t pad_begin[WINDOW_MAX_RANK]; /* auto_pad is resolved */
    int64_t pad_end[WINDOW_MAX_RANK];   /* without what ceil_mode or output_padding adds */
};

/* For Conv, ConvTranspose, DeformConv and the pools, global ones included. Checks the attributes
 * and the shapes of all inputs, and reads no output, so it serves infer; after that it cannot fail.
 */
opd_status window_read(struct window *window, const opd_node *node, opd_error *error);

/* Puts axes of size 1 in front until the window has `rank` axes. */
void window_widen(struct window *window, int rank);

#endif

/* One interface to the versions of XNNPACK in Debian 12, Ubuntu 24.04 and Debian 13. */
#ifndef XNNPACK_LIBRARY_H
#define XNNPACK_LIBRARY_H

#include "plugins/common/window.h"

struct xnn_operator;

enum layer_kind {
    LAYER_CONVOLUTION,
    LAYER_TRANSPOSED,
    LAYER_CONNECTED, /* its window has one group, the channels, and nothing else */
};

/* An operator fixes all of this when it is created, but for the batch and the image sizes. */
struct layer {
    enum layer_kind kind;
    struct window window; /* of rank 2 */
    int64_t batch;
    int64_t input_pitch;
    int64_t output_pitch;
    float low; /* of the clamp, which is not the operator's */
    float high;
};

/* How far a transposed convolution's output goes past the last position that its pads leave. */
static inline int64_t layer_adjustment(const struct window *window, int axis)
{
    int64_t full = (window->input[axis] - 1) * window->stride[axis] +
                   (window->kernel[axis] - 1) * window->dilation[axis] + 1;

    return window->output[axis] - (full - window->pad_begin[axis] - window->pad_end[axis]);
}

opd_status library_init(const opd_host *host, opd_error *error);

/* Copies weights[output channel][kernel row][kernel column][input channel of the group]. The
 * operator has no bias and no bounds. */
opd_status library_create(struct xnn_operator **op, const struct layer *layer, const float *weights,
                          opd_error *error);
void library_delete(struct xnn_operator *op);

/* Sets the sizes that library_run() works on. When the image size has changed, one of the two
 * builds a table of pointers anew. */
opd_status library_reshape(struct xnn_operator *op, const struct layer *layer, const opd_host *host,
                           size_t *workspace_bytes, opd_error *error);
opd_status library_run(struct xnn_operator *op, const struct layer *layer, const opd_host *host,
                       const float *input, float *output, void *workspace, opd_error *error);

#endif

/* One pass of pointwise work: an operator, or what follows a convolution or a GEMM. */
#ifndef CUDNN_MAP_H
#define CUDNN_MAP_H

#include "plugins/common/post_ops.h"
#include "plugins/cudnn/kernels.h"

/* A copy of x to y, until the caller sets an operation or an activation. All inputs broadcast to y,
 * which has fewer than 2^31 elements; b and c may be NULL. No tensor needs its data yet. */
void map_init(struct map_args *map, const opd_tensor *y, const opd_tensor *x, const opd_tensor *b,
              const opd_tensor *c);

/* The same for channels-last tensors, where y is dense and has more channels: those are zeroed. */
void map_init_padding(struct map_args *map, const opd_tensor *y, const opd_tensor *x);

/* y = x + bias, with the post-ops' activation and residual. `bias` and `residual` may be NULL. */
void map_init_post_ops(struct map_args *map, const opd_tensor *y, const opd_tensor *x,
                       const opd_tensor *bias, const opd_tensor *residual,
                       const struct post_ops *post_ops);

opd_status map_queue(const struct map_args *map, void *stream, void *y, void *x, void *b, void *c,
                     opd_error *error);

static inline void *data_of(const opd_tensor *tensor)
{
    return tensor ? tensor->data : NULL;
}

#endif

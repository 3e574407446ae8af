/* The filter tables of Resize and Upsample, for their kernels of any dtype. */
#ifndef SIMD_POOL_RESIZE_H
#define SIMD_POOL_RESIZE_H

#include "plugins/common/resize.h"
#include "plugins/simd/core/parallel_for.h"
#include "plugins/simd/core/window.h"

/* The input positions behind one output position. */
struct resampler_taps {
    int64_t first;
    int64_t count;
    const float *weights;
};

struct resampler {
    struct parallel_for work;
    int64_t channels;
    int64_t input_pitch;
    int64_t output_pitch;
    int64_t input[AXES];
    int64_t output[AXES];
    int64_t line_bytes;
    const struct resampler_taps *taps[AXES];
    void *extra;
    struct resampler_taps tables[]; /* then their weights */
};

#define resampler_read BASE(resampler_read)
opd_status resampler_read(struct resize_geometry *resize, const opd_node *node, opd_error *error);

/* Binds a struct resampler, with room for `extra` bytes. An item is one line of the output. */
#define resampler_bind BASE(resampler_bind)
opd_status resampler_bind(opd_call *call, parallel_for_task *task, size_t extra, opd_error *error);

#endif

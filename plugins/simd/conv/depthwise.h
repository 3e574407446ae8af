/* Depthwise convolution, one row of the output at a time. A packing holds, for each vector of
 * channels, the bias and then each tap. */
#ifndef SIMD_CONV_DEPTHWISE_H
#define SIMD_CONV_DEPTHWISE_H

#include "plugins/simd/conv/conv.h"

#define DEPTHWISE_MAX_LINES 64

/* The rows of the input that one row of the output needs, without those in the padding. */
struct lines {
    int64_t count;
    int64_t pitch;
    struct {
        const element *pixels;
        int64_t tap; /* that of the first pixel */
    } of[DEPTHWISE_MAX_LINES];
};

static inline int64_t depthwise_size(const struct conv *conv, int64_t channels)
{
    return (1 + conv->taps) * round_up(channels, LANES);
}

#define depthwise_check LEVEL(depthwise_check)
opd_status depthwise_check(const struct conv *conv, opd_error *error);

/* Nanoseconds of arithmetic. */
#define depthwise_cost LEVEL(depthwise_cost)
double depthwise_cost(const struct conv *conv);

/* Into zeroed memory. `bias` may be NULL. */
#define depthwise_pack LEVEL(depthwise_pack)
void depthwise_pack(const struct conv *conv, const float *weights, const float *bias, float *to);

/* Computes `channels` channels of one row, with conv's epilogue. The target holds elements. */
#define depthwise_row LEVEL(depthwise_row)
void depthwise_row(const struct conv *conv, const struct lines *lines, const float *packing,
                   int64_t channels, const struct epilogue_target *target);

#endif

/* What the int8 microkernels share: the way from sums to real numbers, and from those to bytes. */
#ifndef SIMD_UKERNELS_INT8_REQUANTIZE_H
#define SIMD_UKERNELS_INT8_REQUANTIZE_H

#include "plugins/simd/isa/integer.h"
#include "plugins/simd/ukernels/int8.h"

/* A clamp and a rounding. It takes real numbers that have been multiplied by `inverse`. */
struct int8_rounding {
    vec high;
    wvec zero_point;
    bvec low;
    float inverse;
};

INLINE struct int8_rounding rounding_for(const struct int8_rows *output, float low, float high)
{
    float inverse = output->floats ? 1 : 1 / output->quantization.scale;
    vec limit = vec_splat(UINT8_MAX + 1);
    wvec zero_point = (int16_t)output->quantization.zero_point + (wvec){0};
    ivec lowest = ivec_round(vec_at_most(vec_splat(low * inverse), limit));

    return (struct int8_rounding){vec_at_most(vec_splat(high * inverse), limit), zero_point,
                                  bvec_narrow(lowest, lowest, lowest, lowest, zero_point), inverse};
}

INLINE ivec rounding_round(const struct int8_rounding *rounding, vec x)
{
    return ivec_round(vec_at_most(x, rounding->high));
}

/* In the order of bvec_narrow. */
INLINE bvec rounding_narrow(const struct int8_rounding *rounding, ivec a, ivec b, ivec c, ivec d)
{
    return bvec_max(bvec_narrow(a, b, c, d, rounding->zero_point), rounding->low);
}

/* A vector of struct int8_channels, with the input's and the output's quantisation folded in. */
struct int8_scaling {
    ivec start; /* of the sum */
    uvec zero_points;
    vec multipliers;
    vec biases;
};

INLINE struct int8_scaling scaling_for(const struct int8_channels *channels, int64_t channel,
                                       struct quantization input, float inverse)
{
    const struct int8_channels *own = channels + (uint64_t)channel / INT8_MOST_LANES;
    uint64_t lane = (uint64_t)channel % INT8_MOST_LANES;

    return (struct int8_scaling){
        .start = (ivec)((uvec)ivec_load(own->totals + lane) * (uint32_t)-input.zero_point),
        .zero_points = (uvec)ivec_load(own->zero_points + lane),
        .multipliers = vec_load(own->multipliers + lane) * input.scale * inverse,
        .biases = vec_load(own->biases + lane) * inverse,
    };
}

INLINE vec scaling_apply(const struct int8_scaling *scaling, ivec sum)
{
    return ivec_to_float(sum) * scaling->multipliers + scaling->biases;
}

#define int8_gemm_ukernel LEVEL(int8_gemm_ukernel)
void int8_gemm_ukernel(struct int8_gemm_args *args);

#define int8_depthwise_ukernel LEVEL(int8_depthwise_ukernel)
void int8_depthwise_ukernel(const struct int8_depthwise_args *args);

#define INT8_TILE_VECTORS (REGISTERS / 8)

extern const struct int8_row_ukernels BASE(int8_row_ukernels);

#endif

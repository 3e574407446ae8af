/* Elementary functions of vectors, good to a few units in the last place. All pass NaN. The
 * polynomials are weighted minimax fits over the ranges given. */
#ifndef SIMD_ISA_VECTOR_MATH_H
#define SIMD_ISA_VECTOR_MATH_H

#include "plugins/simd/isa/vector.h"

/* Adding this rounds a small float to an integer, and leaves that in the sum's low bits. */
#define ROUNDER 12582912.0F

/* The highest power's coefficient comes first. */
#define POLYNOMIAL(x, ...)                                                                         \
    vec_polynomial(x, (const float[]){__VA_ARGS__},                                                \
                   sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

INLINE vec vec_polynomial(vec x, const float *coefficients, size_t count)
{
    vec sum = vec_splat(coefficients[0]);

    UNROLL
    for (size_t i = 1; i < count; i++) {
        sum = vec_fma(sum, x, vec_splat(coefficients[i]));
    }
    return sum;
}

/* 2^n from the low bits of n, for n from -126 to 127; 0 for -127 and infinity for 128. */
INLINE vec vec_power_of_two(uvec n)
{
    return (vec)((n + 127) << 23);
}

/* Splits e^x into 2^n * (1 + result), and leaves n + ROUNDER in `rounded`. */
INLINE vec vec_exp_split(vec x, vec *rounded)
{
    *rounded = vec_fma(x, vec_splat(1.44269504F), vec_splat(ROUNDER));
    vec n = *rounded - ROUNDER;
    vec r = vec_fma(n, vec_splat(2.12194440e-4F), vec_fma(n, vec_splat(-0.693359375F), x));

    /* |r| <= ln(2) / 2 */
    return vec_fma(POLYNOMIAL(r, 0.00139464517F, 0.0083665872F, 0.041666282F, 0.16666543F, 0.5F),
                   r * r, r);
}

/* For x <= 0, as in Softmax. */
INLINE vec vec_exp_negative(vec x)
{
    vec rounded;
    vec fraction = vec_exp_split(vec_at_least(x, vec_splat(-88.0F)), &rounded);
    vec scale = vec_power_of_two((uvec)rounded);

    return vec_fma(fraction, scale, scale);
}

/* e^x - 1, for x <= 0. */
INLINE vec vec_expm1_negative(vec x)
{
    vec rounded;
    vec fraction = vec_exp_split(vec_at_least(x, vec_splat(-88.0F)), &rounded);
    vec scale = vec_power_of_two((uvec)rounded);

    return vec_fma(fraction, scale, scale - 1.0F);
}

INLINE vec vec_exp(vec x)
{
    vec rounded;
    vec fraction = vec_exp_split(vec_clamp(x, vec_splat(-104.0F), vec_splat(89.0F)), &rounded);
    uvec n = (uvec)rounded - (uvec)vec_splat(ROUNDER);
    uvec half = (uvec)((ivec)n >> 1); /* 2^n alone may be out of range */

    return (fraction + 1.0F) * vec_power_of_two(half) * vec_power_of_two(n - half);
}

/* log(1 + x), for 1 + x from sqrt(1/2) to sqrt(2), by the series of 2 atanh(x / (2 + x)). */
INLINE vec vec_log_near_one(vec x)
{
    vec s = x / (x + 2.0F);

    return s * POLYNOMIAL(s * s, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F);
}

INLINE vec vec_log(vec x)
{
    ivec exponent = (ivec)((uvec)x - (uvec)vec_splat(0.70710678F)) >> 23;
    vec fraction = (vec)((uvec)x - ((uvec)exponent << 23));
    vec result = vec_fma(__builtin_convertvector(exponent, vec), vec_splat(0.69314718F),
                         vec_log_near_one(fraction - 1.0F));

    result = vec_if_less(x, vec_splat(0x1p-126F), vec_splat(-__builtin_inff()), result);
    result = vec_if_less(x, vec_zero(), vec_splat(__builtin_nanf("")), result);
    return vec_if_less(x, vec_splat(__builtin_inff()), result, x);
}

/* Splits 2^x into *scale * result, for x from -127, which gives 0, to 128, which gives infinity. */
INLINE vec vec_exp2_split(vec x, vec *scale)
{
    vec rounded = x + (ROUNDER + 127);

    *scale = (vec)((uvec)rounded << 23);
    return POLYNOMIAL(x - (rounded - (ROUNDER + 127)), 0.00132647498F, 0.00967152061F,
                      0.0555073376F, 0.24022242F, 0.693146978F, 1.0F);
}

/* numerator / (1 + e^-x). Far below 0 its relative error grows, to 4e-6 where it underflows. */
INLINE vec vec_logistic(vec numerator, vec x)
{
    vec scale;
    vec power = vec_clamp(x * -1.44269504F, vec_splat(-127.0F), vec_splat(128.0F));
    vec fraction = vec_exp2_split(power, &scale);

    return numerator / vec_fma(fraction, scale, vec_splat(1.0F));
}

INLINE vec vec_sigmoid(vec x)
{
    return vec_logistic(vec_splat(1.0F), x);
}

INLINE vec vec_tanh(vec x)
{
    vec t = vec_expm1_negative(vec_abs(x) * -2.0F);

    return vec_copy_sign(t / (t + 2.0F), x);
}

/* The standard normal distribution's mass beyond x, for x from 0 to 6, to within 1e-7. */
INLINE vec vec_normal_tail(vec x)
{
    vec logarithm =
        POLYNOMIAL(x, -1.48759332e-06F, 2.40979955e-05F, -0.000118232578F, -0.000288092247F,
                   0.00724110506F, -0.0526030439F, -0.459179219F, -1.15110772F, -1.0F);
    vec scale;
    vec fraction = vec_exp2_split(logarithm, &scale);

    return fraction * scale;
}

INLINE vec vec_erf(vec x)
{
    vec size = vec_abs(x);
    vec post_ops = vec_normal_tail(vec_at_most(size * 1.41421356F, vec_splat(6.0F)));
    vec far = vec_copy_sign(vec_fma(post_ops, vec_splat(-2.0F), vec_splat(1.0F)), x);
    vec near = x * POLYNOMIAL(x * x, 0.00471990747F, -0.026758147F, 0.112828379F, -0.376126093F,
                              1.12837917F);

    return vec_if_less(size, vec_splat(0.5F), near, far);
}

/* x * (1 + erf(x / sqrt(2))) / 2, in a form that does not cancel. */
INLINE vec vec_gelu(vec x)
{
    vec size = vec_at_most(vec_abs(x), vec_splat(6.0F));
    vec positive = vec_fma(x, vec_splat(0.5F), vec_abs(x) * 0.5F); /* NaN at -inf, as GELU is */

    return vec_fma(-size, vec_normal_tail(size), positive);
}

INLINE vec vec_gelu_tanh(vec x)
{
    return vec_logistic(x, x * vec_fma(x * x, vec_splat(0.0713548163F), vec_splat(1.59576912F)));
}

#endif

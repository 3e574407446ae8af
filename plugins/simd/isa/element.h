/* What a level's tensors hold: floats, or at a bfloat16 level their upper halves. Registers always
 * hold floats, so vec_read widens and vec_write rounds to nearest even.
 *
 * The factors of a matrix product are the exception. A lane has room for FACTORS of them, which are
 * neighbours along the sum, and vec_dot adds all their products at once. Packed weights are
 * therefore counted in floats at every level. */
#ifndef SIMD_ISA_ELEMENT_H
#define SIMD_ISA_ELEMENT_H

#include "plugins/simd/isa/vector.h"

#ifdef SIMD_BFLOAT16
#define BFLOAT16 true
#define FACTORS 2
typedef uint16_t element;
#else
#define BFLOAT16 false
#define FACTORS 1
typedef float element;
#endif

typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE uvec bfloat16_bits(vec x)
{
    uvec bits = (uvec)x;
    uvec is_nan = (uvec)((ivec)vec_abs(x) > 0x7f800000);

    return (is_nan & (bits >> 16 | 0x40)) | (~is_nan & (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Per level:
 *   vec_read          LANES elements; vec_write and vec_write_part likewise
 *   vec_write_two     two vectors, one after the other
 *   factors_splat     the FACTORS elements at `from`, in every lane
 *   factors_splat_one just the first of them, and zeros
 *   factors_read      LANES elements, each lane with the FACTORS among which its own lies
 *   vec_dot           sum + the products of a's and b's factors, for a tile as in vec_accumulate */
#ifndef SIMD_BFLOAT16

INLINE element element_from(float value)
{
    return value;
}

#define vec_read vec_load
#define vec_write vec_store
#define vec_write_part vec_store_part
#define factors_read vec_load
#define vec_dot vec_accumulate

INLINE vec factors_splat(const element *from)
{
    return vec_splat(*from);
}

INLINE vec factors_splat_one(const element *from)
{
    return vec_splat(*from);
}

#else

INLINE element element_from(float value)
{
    uint32_t bits;

    memcpy(&bits, &value, sizeof bits);
    if ((bits & INT32_MAX) > 0x7f800000) {
        return (element)(bits >> 16 | 0x40);
    }
    return (element)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE vec factors_splat(const element *from)
{
    uint32_t pair;

    memcpy(&pair, from, sizeof pair);
    return (vec)(pair + (uvec){0});
}

#ifdef SIMD_AVX512

/* One permutation, where widening and shifting would be two instructions. */
INLINE vec vec_read(const element *from)
{
    uvec order = (uvec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    __m512i narrow = _mm512_castsi256_si512(_mm256_loadu_si256((const void *)from));

    return (vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)order, narrow);
}

INLINE void vec_write(element *to, vec value)
{
    _mm256_storeu_si256((void *)to, (__m256i)_mm512_cvtneps_pbh(value));
}

INLINE void vec_write_part(element *to, vec value, int64_t count)
{
    _mm256_mask_storeu_epi16(to, (__mmask16)((1U << count) - 1),
                             (__m256i)_mm512_cvtneps_pbh(value));
}

INLINE vec factors_splat_one(const element *from)
{
    return (vec)_mm512_maskz_set1_epi16(0x55555555, (short)*from);
}

INLINE vec factors_read(const element *from)
{
    ivec order = {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
    __m512i pairs = _mm512_castsi256_si512(_mm256_loadu_si256((const void *)from));

    return (vec)_mm512_permutexvar_epi32((__m512i)order, pairs);
}

INLINE vec vec_dot(vec sum, vec a, vec b)
{
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#else

INLINE vec vec_read(const element *from)
{
    halves narrow;

    memcpy(&narrow, from, sizeof narrow);
    return (vec)(__builtin_convertvector(narrow, uvec) << 16);
}

INLINE void vec_write_part(element *to, vec value, int64_t count)
{
    halves narrow = __builtin_convertvector(bfloat16_bits(value), halves);

    memcpy(to, &narrow, (size_t)count * sizeof *to);
}

INLINE void vec_write(element *to, vec value)
{
    vec_write_part(to, value, LANES);
}

INLINE vec factors_splat_one(const element *from)
{
    return (vec)((uint32_t)*from + (uvec){0});
}

INLINE vec factors_read(const element *from)
{
    uvec pairs = {0};

    for (int lane = 0; lane < LANES; lane++) {
        pairs[lane] = from[lane & ~1] | (uint32_t)from[lane | 1] << 16;
    }
    return (vec)pairs;
}

INLINE vec vec_dot(vec sum, vec a, vec b)
{
    sum = vec_fma((vec)((uvec)a & 0xffff0000), (vec)((uvec)b & 0xffff0000), sum);
    return vec_fma((vec)((uvec)a << 16), (vec)((uvec)b << 16), sum);
}

#endif
#endif

INLINE void vec_write_two(element *to, vec first, vec second)
{
#if defined(SIMD_BFLOAT16) && defined(SIMD_AVX512)
    _mm512_storeu_si512(to, (__m512i)_mm512_cvtne2ps_pbh(second, first));
#else
    vec_write(to, first);
    vec_write(to + LANES, second);
#endif
}

INLINE vec vec_read_once(const element *from)
{
    return BFLOAT16 ? vec_read(from) : vec_load_once((const void *)from);
}

INLINE void vec_write_up_to(element *to, vec value, int64_t left)
{
    if (left >= LANES) {
        vec_write(to, value);
    } else {
        vec_write_part(to, value, left);
    }
}

/* The lanes' factors, from two vectors of numbers that bfloat16 holds exactly. */
INLINE vec factors_join(vec first, vec second)
{
    return (vec)((uvec)first >> 16 | (uvec)second);
}

/* The following are for memory that holds elements if `narrow`, and else floats. */
INLINE int64_t size_as(bool narrow)
{
    return narrow ? sizeof(element) : sizeof(float);
}

INLINE vec vec_load_as(bool narrow, const void *base, int64_t index)
{
    return BFLOAT16 && narrow ? vec_read((const element *)base + index)
                              : vec_load((const float *)base + index);
}

INLINE void vec_store_as(bool narrow, void *base, int64_t index, vec value, int64_t left)
{
    if (BFLOAT16 && narrow) {
        vec_write_up_to((element *)base + index, value, left);
    } else {
        vec_store_up_to((float *)base + index, value, left);
    }
}

/* Both read whole vectors, and elements_widen() writes them too. */
INLINE void elements_widen(float *to, const element *from, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        vec_store(to + i, vec_read(from + i));
    }
}

INLINE void elements_round(element *to, const float *from, int64_t count)
{
    int64_t i = 0;

    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        vec_write_two(to + i, vec_load(from + i), vec_load(from + i + LANES));
    }
    for (; i < count; i += LANES) {
        vec_write_up_to(to + i, vec_load(from + i), count - i);
    }
}

#endif

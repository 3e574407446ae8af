/* Cast between float32 and the dtypes that pixels and half-precision models come in. */
#include "plugins/simd/elementwise/pointwise.h"

typedef uint8_t bytes __attribute__((vector_size(LANES)));

INLINE ivec choose(ivec condition, ivec then, ivec otherwise)
{
    return (condition & then) | (~condition & otherwise);
}

INLINE vec from_float16(ivec bits)
{
    ivec size = bits & 0x7fff;
    ivec normal = (size << 13) + (((size >= 0x7c00) & (112 << 23)) + (112 << 23));
    ivec subnormal = (ivec)(__builtin_convertvector(size, vec) * 0x1p-24F);

    return vec_copy_sign((vec)choose(size < 0x400, subnormal, normal), (vec)((uvec)bits << 16));
}

/* Rounds to nearest even. */
INLINE ivec to_float16(vec x)
{
    ivec size = (ivec)vec_abs(x);
    ivec normal = (ivec)(((uvec)size - (112 << 23) + 0xfff + ((uvec)size >> 13 & 1)) >> 13);
    ivec subnormal = (ivec)(vec_abs(x) + 0.5F) - (ivec)vec_splat(0.5F);
    ivec beyond = ((size > 0x7f800000) & 0x200) | 0x7c00;
    ivec result = choose(size < (113 << 23), subnormal, choose(size < (143 << 23), normal, beyond));

    return result | ((ivec)x >> 16 & 0x8000);
}

void cast_widen(opd_dtype dtype, float *to, const void *from, int64_t count)
{
    for (int64_t i = 0; dtype == OPD_UINT8 && i < count; i += LANES) {
        bytes narrow;

        memcpy(&narrow, (const uint8_t *)from + i, sizeof narrow);
        ivec wide = __builtin_convertvector(__builtin_convertvector(narrow, halves), ivec);
        vec_store(to + i, __builtin_convertvector(wide, vec));
    }
    for (int64_t i = 0; dtype != OPD_UINT8 && i < count; i += LANES) {
        halves narrow;

        memcpy(&narrow, (const uint16_t *)from + i, sizeof narrow);
        ivec wide = __builtin_convertvector(narrow, ivec);
        vec_store(to + i, dtype == OPD_FLOAT16 ? from_float16(wide) : (vec)((uvec)wide << 16));
    }
}

INLINE void store_lanes(void *to, const void *lanes, size_t size, int64_t left)
{
    if (left >= LANES) {
        memcpy(to, lanes, LANES * size);
    } else {
        memcpy(to, lanes, left * size);
    }
}

void cast_narrow(opd_dtype dtype, void *to, const float *from, int64_t count)
{
    for (int64_t i = 0; dtype == OPD_UINT8 && i < count; i += LANES) {
        vec x = vec_load(from + i);
        vec fitting = vec_if_less(vec_zero(), x, vec_at_most(x, vec_splat(255.0F)), vec_zero());
        halves whole = __builtin_convertvector(__builtin_convertvector(fitting, ivec), halves);
        bytes narrow = __builtin_convertvector(whole, bytes);

        store_lanes((uint8_t *)to + i, &narrow, sizeof(uint8_t), count - i);
    }
    for (int64_t i = 0; dtype != OPD_UINT8 && i < count; i += LANES) {
        vec x = vec_load(from + i);
        ivec wide = dtype == OPD_FLOAT16 ? to_float16(x) : (ivec)bfloat16_bits(x);
        halves narrow = __builtin_convertvector(wide, halves);

        store_lanes((uint16_t *)to + i, &narrow, sizeof(uint16_t), count - i);
    }
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct activation none = activation_none();

    (void)error;
    return pointwise_estimate(call, &none, 10, estimate);
}

static opd_status bind(opd_call *call, opd_error *error)
{
    struct pointwise copy = {.activation = activation_none(), .input_count = 1};

    return pointwise_bind(call, &copy, error);
}

#define NARROW                                                                                     \
    {                                                                                              \
        .dtypes = CAST_DTYPES, .layout = OPD_LAYOUT_SHARED, .density = OPD_PITCHED                 \
    }

static const opd_signature signatures[] = {
    {INPUTS(NARROW), OUTPUTS(SHARED_WITH(0))},
    {INPUTS(SHARED_WITH(0)), OUTPUTS(NARROW)},
};

static const opd_kernel kernels[] = {
    {
        PARALLEL_KERNEL("pointwise", "Cast"),
        SIGNATURES(signatures),
        .supports = supports,
        .bind = bind,
        .run = parallel_for_run,
    },
};

DEFINE_TABLE(cast, kernels);

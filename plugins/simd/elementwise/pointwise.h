/* Applies a formula to each element of up to three broadcast operands, in any layout.
 *
 * The work is cut into tiles that fit L1. A formula sees rows of floats or of the level's
 * elements. An operand that is not such rows, for its strides or its dtype, passes through a
 * buffer. */
#ifndef SIMD_ELEMENTWISE_POINTWISE_H
#define SIMD_ELEMENTWISE_POINTWISE_H

#include "plugins/simd/core/parallel_for.h"

#define POINTWISE_INPUTS 3

struct pointwise_tile {
    int64_t rows;
    int64_t columns;
    void *output;
    int64_t output_pitch;
    const void *inputs[POINTWISE_INPUTS];
    int64_t pitches[POINTWISE_INPUTS];
    bool splats[POINTWISE_INPUTS];     /* one element stands for each row */
    bool narrow[1 + POINTWISE_INPUTS]; /* the output, or an input, holds elements */
    float alpha;
    float beta;
    float low;
    float high;
};

typedef void formula(const struct pointwise_tile *tile);
typedef vec vec_formula(vec a, vec b, vec c, vec alpha, vec beta);

INLINE vec tile_result(const struct pointwise_tile *tile, int inputs, vec_formula *apply,
                       const void *const *from, const bool *narrow, const int64_t *masks,
                       int64_t column)
{
    vec a = vec_load_as(narrow[0], from[0], column & masks[0]);
    vec b = inputs > 1 ? vec_load_as(narrow[1], from[1], column & masks[1]) : a;
    vec c = inputs > 2 ? vec_load_as(narrow[2], from[2], column & masks[2]) : a;

    return vec_clamp(apply(a, b, c, vec_splat(tile->alpha), vec_splat(tile->beta)),
                     vec_splat(tile->low), vec_splat(tile->high));
}

/* An input that is one element for each row is read from `spread`, where the mask pins the column.
 */
INLINE void tile_apply_as(bool mixed, const struct pointwise_tile *given, int inputs,
                          vec_formula *apply)
{
    const struct pointwise_tile tile = *given; /* so that stores cannot alias it */
    float spread[POINTWISE_INPUTS][LANES];
    int64_t masks[POINTWISE_INPUTS];
    int64_t whole = tile.columns / LANES * LANES;
    bool rounds = mixed && tile.narrow[0];

    for (int64_t row = 0; row < tile.rows; row++) {
        const void *from[POINTWISE_INPUTS];
        bool narrow[POINTWISE_INPUTS];
        void *to = (char *)tile.output + row * tile.output_pitch * size_as(rounds);

        UNROLL
        for (int i = 0; i < inputs; i++) {
            narrow[i] = mixed && tile.narrow[1 + i];
            from[i] = (const char *)tile.inputs[i] + row * tile.pitches[i] * size_as(narrow[i]);
            masks[i] = tile.splats[i] ? 0 : -1;
            if (tile.splats[i]) {
                vec_store(spread[i],
                          vec_splat(narrow[i] ? vec_read(from[i])[0] : *(const float *)from[i]));
                from[i] = spread[i];
                narrow[i] = false;
            }
        }
        for (int64_t column = 0; column < whole; column += LANES) {
            vec_store_as(rounds, to, column,
                         tile_result(&tile, inputs, apply, from, narrow, masks, column), LANES);
        }
        if (whole < tile.columns) {
            vec_store_as(rounds, to, whole,
                         tile_result(&tile, inputs, apply, from, narrow, masks, whole),
                         tile.columns - whole);
        }
    }
}

INLINE void tile_apply(const struct pointwise_tile *tile, int inputs, vec_formula *apply)
{
    if (BFLOAT16 && (tile->narrow[0] || tile->narrow[1] || tile->narrow[2] || tile->narrow[3])) {
        tile_apply_as(true, tile, inputs, apply);
    } else {
        tile_apply_as(false, tile, inputs, apply);
    }
}

/* Defines a formula from an expression of the vectors a, b, c, alpha and beta. */
#define FORMULA(name, inputs, expression)                                                          \
    static inline vec name##_of(vec a, vec b, vec c, vec alpha, vec beta)                          \
    {                                                                                              \
        (void)b, (void)c, (void)alpha, (void)beta;                                                 \
        return (expression);                                                                       \
    }                                                                                              \
    static void name(const struct pointwise_tile *tile)                                            \
    {                                                                                              \
        tile_apply(tile, inputs, name##_of);                                                       \
    }

struct pointwise {
    formula *apply; /* NULL: the activation alone, of input 0 */
    struct activation activation;
    float alpha;
    float beta;
    int input_count;
    /* The packing holds inputs 1 and 2, each with one float per channel. */
    bool packed_channels;
    /* The formula takes every operand in its own dtype, as whole rows. */
    bool typed;
};

/* `instructions` is the formula's count for one vector. */
#define pointwise_estimate LEVEL(pointwise_estimate)
opd_status pointwise_estimate(const opd_call *call, const struct activation *activation,
                              double instructions, opd_estimate *estimate);

/* For a kernel that runs with parallel_for_run(). */
#define pointwise_bind LEVEL(pointwise_bind)
opd_status pointwise_bind(opd_call *call, const struct pointwise *pointwise, opd_error *error);

#define SHARED_WITH(with)                                                                          \
    EITHER(.layout = OPD_LAYOUT_SHARED, .density = OPD_PITCHED, .flags = (with))
#define STRIDED_WITH(with) EITHER(.density = OPD_STRIDED, .flags = (with))

/* Every input may be the output. */
#define POINTWISE_SIGNATURES                                                                       \
    {INPUTS(SHARED_WITH(OPD_OPERAND_IN_PLACE)), OUTPUTS(SHARED_WITH(0))},                          \
    {                                                                                              \
        INPUTS(STRIDED_WITH(OPD_OPERAND_IN_PLACE)), OUTPUTS(STRIDED_WITH(0))                       \
    }

/* ---- cast.c ---- */

#define CAST_DTYPES (OPD_BIT(OPD_UINT8) | OPD_BIT(OPD_FLOAT16) | OPD_BIT(OPD_BFLOAT16))

/* Between floats and `count` elements of one of those dtypes. Both read whole vectors, and
 * cast_widen() writes them too. */
#define cast_widen BASE(cast_widen)
void cast_widen(opd_dtype dtype, float *to, const void *from, int64_t count);
#define cast_narrow BASE(cast_narrow)
void cast_narrow(opd_dtype dtype, void *to, const float *from, int64_t count);

#endif

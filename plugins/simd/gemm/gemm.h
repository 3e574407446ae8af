/* The matrix product under every convolution and fully connected layer:
 *
 *     output[row][column] = bias[column] + sum over tap, k of input(row, tap)[k] *
 * weights[tap][k][column]
 *
 * Each element is one chain of multiply-adds in that order, so no way of cutting the output into
 * blocks, and no thread count, changes a bit of it.
 *
 * Weights are packed in panels of PANEL columns, each stored row after row. The last panel is only
 * as many vectors wide as it needs, and is padded with zeros, like the bias. A row of a panel
 * holds FACTORS values of k, and each tap starts a new row. */
#ifndef SIMD_PRODUCT_H
#define SIMD_PRODUCT_H

#include "plugins/simd/arithmetic.h"
#include "plugins/simd/epilogue.h"

/* The register tile. */
#define TILE_ROWS 6
#define TILE_VECTORS (REGISTERS / 8)
#define PANEL ((int64_t)TILE_VECTORS * LANES)

/* A tile of few sums waits for its own multiply-adds, so two kinds of tile span two panels. A
 * joined one takes a last, lone vector with the panel before it; without fused multiply-adds no
 * register is left for that. A paired one is for a product of very few rows. */
#define HAS_JOINED_TILE (LANES > 4)
#define JOINED_ROWS 4
#define PAIRED_ROWS 2 /* at most */

struct product {
    int64_t rows;
    int64_t taps;
    int64_t depth; /* of one tap */
    int64_t columns;

    /* input(row, tap) is table[tap * table_pitch + row] + shift or, where there is no table and
     * just one tap, input + row * input_pitch. */
    const void *const *table; /* of elements, like the input */
    int64_t table_pitch;
    int64_t shift;
    const void *input;
    int64_t input_pitch;

    const float *weights;
    const float *bias; /* or NULL */
    struct target target;
    const struct epilogue *epilogue; /* or NULL, if there is no residual either */

    size_t cache_bytes; /* of L2; a deep panel is taken in pieces that fit it */
    const float *ahead; /* what the caller needs next, to be prefetched meanwhile */
    int64_t ahead_count;
};

#define product_run LEVEL(product_run)
void product_run(const struct product *product);

/* Nanoseconds of arithmetic. */
#define product_cost LEVEL(product_cost)
double product_cost(int64_t rows, int64_t taps, int64_t depth, int64_t columns);

/* The same two for floats, at any level. */
#ifdef SIMD_BFLOAT16
void BASE(product_run)(const struct product *product);
double BASE(product_cost)(int64_t rows, int64_t taps, int64_t depth, int64_t columns);
#endif

static inline int64_t panel_rows(int64_t depth)
{
    return divide_up(depth, FACTORS);
}

/* Floats in a packed matrix, and also where the panel that starts at column `columns` lies. */
static inline int64_t panels_size(int64_t rows, int64_t columns)
{
    return rows * round_up(columns, LANES);
}

static inline int64_t panel_width(int64_t columns, int64_t first_column)
{
    return least(PANEL, round_up(columns - first_column, LANES));
}

/* Sets weights[k][column] of one tap of a panel. */
static inline void panel_set(float *tap, int64_t width, int64_t k, int64_t column, element weight)
{
    memcpy((element *)(tap + k / FACTORS * width + column) + k % FACTORS, &weight, sizeof weight);
}

/* Fills one tap of a panel, padding included, from a matrix with any strides. */
#define panel_pack LEVEL(panel_pack)
void panel_pack(float *to, const element *from, int64_t depth, int64_t depth_stride,
                int64_t columns, int64_t column_stride);

#endif

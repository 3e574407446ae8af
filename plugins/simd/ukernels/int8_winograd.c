/* The microkernels of Winograd's convolution in integers, for the levels that widen their factors.
 * Transformed inputs have 11 bits and weights 13. Sums may wrap around on the way. */
#include "plugins/simd/ukernels/int8_requantize.h"

#define VECTORS 2         /* of a panel */
#define STRIP (4 * LANES) /* columns of the sums */

static void transform(const struct int8_winograd_args *args, int64_t first, int64_t count,
                      const char *from, int64_t line_step, int64_t channels)
{
    int64_t pitch = channels * (int64_t)sizeof(int16_t);
    int64_t step = args->inputs_step;

    for (int64_t tile = 0; tile < count; tile++, from += 2 * pitch) {
        for (int64_t i = 0; i < channels; i += 2 * LANES) {
            int16_t *to = args->inputs + (first + tile) * args->depth + i;
            const char *line = from + i * (int64_t)sizeof(int16_t);
            wvec across[4][4];

            UNROLL
            for (int y = 0; y < 4; y++, line += line_step) {
                wvec second = (wvec)ivec_load(line + pitch);
                wvec third = (wvec)ivec_load(line + 2 * pitch);

                across[y][0] = (wvec)ivec_load(line) - third;
                across[y][1] = second + third;
                across[y][2] = third - second;
                across[y][3] = second - (wvec)ivec_load(line + 3 * pitch);
            }
            UNROLL
            for (int x = 0; x < 4; x++, to += step) {
                ivec_store(to, (ivec)(across[0][x] - across[2][x]));
                ivec_store(to + 4 * step, (ivec)(across[1][x] + across[2][x]));
                ivec_store(to + 8 * step, (ivec)(across[2][x] - across[1][x]));
                ivec_store(to + 12 * step, (ivec)(across[1][x] - across[3][x]));
            }
        }
    }
}

/* One place's product, and how far the next place's weights have been fetched. */
struct product {
    const int16_t *inputs;
    int64_t depth;
    const int16_t *weights;
    int64_t steps;
    int32_t *sums;
    const char *ahead;
    int64_t ahead_step;
};

INLINE void multiply_rows(int rows, struct product *product)
{
    const int16_t *inputs[INT8_WINOGRAD_ROWS];
    const int16_t *weights = product->weights;
    ivec sums[INT8_WINOGRAD_ROWS][VECTORS];

    UNROLL
    for (int row = 0; row < rows; row++, product->inputs += product->depth) {
        inputs[row] = product->inputs;
        sums[row][0] = sums[row][1] = (ivec){0};
    }
    for (int64_t k = 0; k < 2 * product->steps; weights += VECTORS * 2 * LANES) {
        ivec factors[VECTORS] = {ivec_load(weights), ivec_load(weights + 2 * LANES)};

        prefetch_far(product->ahead, 0);
        product->ahead += product->ahead_step;
        UNROLL
        for (int row = 0; row < rows; row++) {
            ivec x = ivec_splat_at(inputs[row] + k);

            sums[row][0] = ivec_dot(sums[row][0], x, factors[0]);
            sums[row][1] = ivec_dot(sums[row][1], x, factors[1]);
        }
        STEP_BY(k, 2);
    }
    UNROLL
    for (int row = 0; row < rows; row++, product->sums += STRIP) {
        ivec_store(product->sums, sums[row][0]);
        ivec_store(product->sums + LANES, sums[row][1]);
    }
}

static void multiply(const struct int8_winograd_args *args, int64_t tiles, int64_t column,
                     const int16_t *weights, int64_t steps)
{
    int64_t count = divide_up(tiles, INT8_WINOGRAD_ROWS);
    int64_t ahead_step = divide_up(VECTORS * BYTES, count);

    for (int place = 0; place < INT8_WINOGRAD_PLACES; place++) {
        struct product product = {.inputs = args->inputs + place * args->inputs_step,
                                  .depth = args->depth,
                                  .weights = weights,
                                  .steps = steps,
                                  .sums = args->sums + place * args->sums_step + column,
                                  .ahead_step = ahead_step};
        int64_t missing = count * INT8_WINOGRAD_ROWS - tiles;

        weights += steps * VECTORS * 2 * LANES;
        product.ahead = (const char *)weights;
        for (int64_t i = 0; i < count; i++) {
            if (missing >= 2) {
                multiply_rows(INT8_WINOGRAD_ROWS - 2, &product);
                missing -= 2;
            } else {
                multiply_rows(INT8_WINOGRAD_ROWS, &product);
            }
        }
    }
}

/* The two pixels of one line of a tile, for one vector of columns. */
INLINE void restore_pair(vec reals[2], const int32_t *sums, int64_t step, bool lower,
                         const struct int8_scaling *scaling)
{
    uvec down[4];

    UNROLL
    for (int x = 0; x < 4; x++, sums += step) {
        uvec second = (uvec)ivec_load(sums + 4 * step);
        uvec third = (uvec)ivec_load(sums + 8 * step);

        down[x] = lower ? second - third - (uvec)ivec_load(sums + 12 * step)
                        : (uvec)ivec_load(sums) + second + third;
    }
    reals[0] = scaling_apply(scaling, ((ivec)(down[0] + down[1] + down[2]) >> 2) + scaling->start);
    reals[1] = scaling_apply(scaling, ((ivec)(down[1] - down[2] - down[3]) >> 2) + scaling->start);
}

static void restore(const struct int8_winograd_args *args, int64_t first, bool lower,
                    int64_t pixels, int64_t columns, const struct int8_channels *channels,
                    const struct int8_sink *sink)
{
    struct int8_rounding rounding = rounding_for(&sink->output, sink->low, sink->high);
    struct int8_scaling scalings[4];
    int64_t step = args->sums_step;

    for (int v = 0; v < 4; v++) {
        scalings[v] = scaling_for(channels, v * LANES, sink->input, &rounding);
    }
    for (int64_t pixel = 0; pixel < pixels; pixel += 2) {
        const int32_t *sums = args->sums + (first + pixel / 2) * STRIP;
        vec reals[2][4] = {{{0}}};

        UNROLL
        for (int v = 0; v < 4; v++) {
            vec pair[2];

            if (v * LANES < columns) {
                restore_pair(pair, sums + v * LANES, step, lower, &scalings[v]);
                reals[0][v] = pair[0];
                reals[1][v] = pair[1];
            }
        }
        for (int i = 0; i < least(2, pixels - pixel); i++) {
            void *to = int8_rows_at(sink->output, pixel + i, 0).data;

            if (sink->output.floats) {
                memcpy(to, reals[i], (size_t)columns * sizeof(float));
            } else {
                bvec_store_up_to(to, bvec_order(rounding_apply(&rounding, 4, reals[i])), columns);
            }
        }
    }
}

const struct int8_winograd_ukernels BASE(int8_winograd_ukernels) = {transform, multiply, restore};

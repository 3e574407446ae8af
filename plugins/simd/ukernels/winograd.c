/* The points of interpolation are 0, 1, -1 and infinity, and for the larger tile also 2 and -2. */
#include "plugins/simd/ukernels/winograd.h"

#include "plugins/simd/isa/index_math.h"
#include "plugins/simd/ukernels/reduce.h"

#include <math.h>

/* Floats by which each plane is fetched ahead: the CPU cannot follow so many streams itself. */
#define NEAR 32

INLINE void spread_weights(int size, vec a, vec b, vec c, vec *to)
{
    if (size == 2) {
        to[0] = a;
        to[1] = (a + c + b) * 0.5F;
        to[2] = (a + c - b) * 0.5F;
        to[3] = c;
        return;
    }
    to[0] = a * 0.25F;
    to[1] = (a + c + b) * (-1.0F / 6);
    to[2] = (a + c - b) * (-1.0F / 6);
    to[3] = (a + c * 4.0F + b * 2.0F) * (1.0F / 24);
    to[4] = (a + c * 4.0F - b * 2.0F) * (1.0F / 24);
    to[5] = c;
}

INLINE void spread_input(int size, const vec *d, vec *to)
{
    if (size == 2) {
        to[0] = d[0] - d[2];
        to[1] = d[1] + d[2];
        to[2] = d[2] - d[1];
        to[3] = d[3] - d[1];
        return;
    }
    vec two = vec_splat(2.0F);
    vec four = vec_splat(4.0F);
    vec even_one = vec_fma(-d[2], four, d[4]);
    vec odd_one = vec_fma(-d[1], four, d[3]);
    vec even_two = d[4] - d[2];
    vec odd_two = d[3] - d[1];

    to[0] = vec_fma(d[0] - d[2], four, even_two);
    to[1] = even_one + odd_one;
    to[2] = even_one - odd_one;
    to[3] = vec_fma(odd_two, two, even_two);
    to[4] = vec_fma(-odd_two, two, even_two);
    to[5] = vec_fma(-odd_two, four, d[5] - d[3]);
}

INLINE void collect_output(int size, const vec *m, vec *to)
{
    vec even_one = m[1] + m[2];
    vec odd_one = m[1] - m[2];

    if (size == 2) {
        to[0] = m[0] + even_one;
        to[1] = odd_one + m[3];
        return;
    }
    vec even_two = m[3] + m[4];
    vec odd_two = m[3] - m[4];

    to[0] = m[0] + even_one + even_two;
    to[1] = vec_fma(odd_two, vec_splat(2.0F), odd_one);
    to[2] = vec_fma(even_two, vec_splat(4.0F), even_one);
    to[3] = vec_fma(odd_two, vec_splat(8.0F), odd_one) + m[5];
}

void transform_weights(int64_t size, const float *taps, int64_t width, float *to, int64_t plane)
{
    for (int64_t i = 0; i < width; i += LANES) {
        vec columns[3][MOST_SPAN] = {0};
        vec row[MOST_SPAN] = {0};

        for (int x = 0; x < 3; x++) {
            const float *top = taps + x * width + i;

            spread_weights((int)size, vec_load(top), vec_load(top + 3 * width),
                           vec_load(top + 6 * width), columns[x]);
        }
        for (int y = 0; y < size + 2; y++) {
            spread_weights((int)size, columns[0][y], columns[1][y], columns[2][y], row);
            for (int x = 0; x < size + 2; x++) {
                vec_store(to + (y * (size + 2) + x) * plane + i, row[x]);
            }
        }
    }
}

INLINE float input_as(int size, const element *const *pixels, int64_t next, int64_t channels,
                      void *to, int64_t plane)
{
    const int span = size + 2;
    vec earlier = vec_zero();
    vec squares = vec_zero(); /* of the last vector, which may reach past the channels */

    for (int64_t channel = 0; channel < channels; channel += LANES) {
        vec rows[MOST_SPAN][MOST_SPAN];
        vec line[MOST_SPAN];
        vec points[MOST_SPAN];
        vec partial[2] = {0}; /* one chain of additions would hold up the rest */

        UNROLL
        for (int y = 0; y < span; y++) {
            UNROLL
            for (int x = 0; x < span; x++) {
                line[x] = vec_read_once(pixels[y * span + x] + channel);
                partial[x % 2] = vec_accumulate(partial[x % 2], line[x], line[x]);
                if (x >= 2) {
                    prefetch_far(pixels[y * span + x] + channel, next);
                }
            }
            spread_input(size, line, rows[y]);
        }
        earlier += squares;
        squares = partial[0] + partial[1];
        for (int x = 0; x < span; x++) {
            UNROLL
            for (int y = 0; y < span; y++) {
                line[y] = rows[y][x];
            }
            spread_input(size, line, points);
            UNROLL
            for (int y = 0; y < span; y++) {
                int64_t at = channel + x * plane + y * span * plane;

                vec_store_as(is_narrow_tile(size), to, at, points[y], LANES);
                prefetch_near((char *)to + at * size_as(is_narrow_tile(size)),
                              NEAR * sizeof(float));
            }
        }
    }
    return reduce_lanes(REDUCE_SUM,
                        earlier + vec_first(squares, (channels - 1) % LANES + 1, vec_zero()));
}

float transform_input(int64_t size, const element *const *pixels, int64_t next, int64_t channels,
                      void *to, int64_t plane)
{
    return size == 2 ? input_as(2, pixels, next, channels, to, plane)
                     : input_as(4, pixels, next, channels, to, plane);
}

/* For whole vectors of channels, and an epilogue that is a residual and a clamp. */
INLINE void output_as(int size, bool narrow, const float *from, int64_t plane, int64_t channels,
                      float low, float high, struct output_tile tile)
{
    const int span = size + 2;

    for (int64_t channel = 0; channel < channels; channel += LANES) {
        vec columns[MOST_SPAN][MOST_SIZE];
        vec line[MOST_SPAN];
        vec pixels[MOST_SIZE];

        for (int x = 0; x < span; x++) {
            UNROLL
            for (int y = 0; y < span; y++) {
                line[y] = vec_load(from + channel + x * plane + y * span * plane);
                prefetch_near(from + channel + x * plane + y * span * plane, NEAR);
            }
            collect_output(size, line, columns[x]);
        }
        for (int64_t y = 0; y < tile.height; y++) {
            char *output =
                (char *)tile.target.output + (y * tile.row_pitch + channel) * size_as(narrow);

            UNROLL
            for (int x = 0; x < span; x++) {
                line[x] = columns[x][y];
            }
            collect_output(size, line, pixels);
            UNROLL
            for (int x = 0; x < size; x++) {
                if (x >= tile.width) {
                    break;
                }
                prefetch_far(output, (x + size) * tile.target.pitch * size_as(narrow));
                if (tile.target.residual) {
                    pixels[x] += vec_read((const element *)tile.target.residual +
                                          y * tile.residual_row_pitch +
                                          x * tile.target.residual_pitch + channel);
                }
                vec_store_as(narrow, output, x * tile.target.pitch,
                             vec_clamp(pixels[x], vec_splat(low), vec_splat(high)), LANES);
            }
        }
    }
}

static void output_clamped(int64_t size, const float *from, int64_t plane, int64_t channels,
                           float low, float high, const struct output_tile *tile)
{
    bool narrow = target_is_narrow(&tile->target);

    if (size == 2 && narrow) {
        output_as(2, true, from, plane, channels, low, high, *tile);
    } else if (size == 2) {
        output_as(2, false, from, plane, channels, low, high, *tile);
    } else if (narrow) {
        output_as(4, true, from, plane, channels, low, high, *tile);
    } else {
        output_as(4, false, from, plane, channels, low, high, *tile);
    }
}

/* Fetches the output and the residual of the tile to the right. */
INLINE void fetch_next(int64_t size, int64_t channels, const struct output_tile *tile)
{
    const struct epilogue_target *target = &tile->target;
    int64_t bytes = size_as(target_is_narrow(target));

    for (int64_t y = 0; y < size; y++) {
        for (int64_t x = size; x < 2 * size; x++) {
            for (int64_t i = 0; i < channels; i += OPD_ALIGNMENT / sizeof(float)) {
                prefetch_far((const char *)target->output,
                             (y * tile->row_pitch + x * target->pitch + i) * bytes);
                if (target->residual) {
                    prefetch_far((const element *)target->residual,
                                 y * tile->residual_row_pitch + x * target->residual_pitch + i);
                }
            }
        }
    }
}

void transform_output(int64_t size, const float *from, int64_t plane, int64_t channels,
                      const struct epilogue *epilogue, const struct output_tile *tile)
{
    if (epilogue_is_simple(epilogue) && channels % LANES == 0) {
        output_clamped(size, from, plane, channels, epilogue->activation.low,
                       epilogue->activation.high, tile);
        return;
    }
    _Alignas(OPD_ALIGNMENT) float sums[TILE_SUMS];
    struct output_tile plain = {
        .target = {.output = sums, .pitch = MOST_TILE_CHANNELS},
        .row_pitch = MOST_SIZE * MOST_TILE_CHANNELS,
        .height = tile->height,
        .width = tile->width,
    };

    fetch_next(size, channels, tile);
    output_clamped(size, from, plane, channels, -INFINITY, INFINITY, &plain);
    tile_finish(sums, channels, epilogue, tile);
}

void tile_finish(float *sums, int64_t channels, const struct epilogue *epilogue,
                 const struct output_tile *tile)
{
    struct epilogue_target target = tile->target;

    for (int64_t y = 0; y < tile->height; y++) {
        target.output = (char *)tile->target.output + y * tile->row_pitch * size_as(target.narrow);
        if (target.residual) {
            target.residual = (const element *)tile->target.residual + y * tile->residual_row_pitch;
        }
        epilogue_run(epilogue, &target, sums + y * MOST_SIZE * MOST_TILE_CHANNELS,
                     MOST_TILE_CHANNELS, tile->width, channels);
    }
}

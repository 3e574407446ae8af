/* The int8 depthwise microkernels. They zip the same pixel of several lines, so that a lane holds
 * factors of one channel, and use that for every output whose window has the pixel. */
#include "plugins/simd/ukernels/int8_requantize.h"

#define BLOCK (DOT_FACTORS * LANES) /* channels */
#define PIXELS (REGISTERS / 2 / DOT_FACTORS < INT8_STRIP_PIXELS ? 2 : INT8_STRIP_PIXELS)

/* clang-format off */
#define FOR_EACH_PIXEL UNROLL for (int pixel = 0; pixel < PIXELS; pixel++)
#define FOR_EACH_VECTOR UNROLL for (int v = 0; v < DOT_FACTORS; v++)
/* clang-format on */

typedef ivec strip_sums[PIXELS][DOT_FACTORS];

/* One block of channels. */
struct block {
    struct int8_scaling scalings[DOT_FACTORS];
    struct int8_rounding rounding;
    const struct int8_depthwise_args *args;
    const char *weights;
    int64_t channel;
};

INLINE void zip_taps(ivec factors[DOT_FACTORS], const char *pixel, const int64_t *offsets)
{
    bvec taps[DOT_FACTORS];

    FOR_EACH_VECTOR {
        taps[v] = bvec_load(pixel + offsets[v]);
    }
    FOR_EACH_VECTOR {
#if DOT_FACTORS == 4
        factors[v] =
            wvec_zip(bvec_zip(taps[0], taps[1], v >= 2), bvec_zip(taps[2], taps[3], v >= 2), v % 2);
#else
        factors[v] = wvec_zip((wvec)taps[0], (wvec)taps[1], v);
#endif
    }
}

INLINE void add_group(int width, int stride, strip_sums sums, const char *input, int64_t step,
                      const int64_t *offsets, const char *weights)
{
    UNROLL
    for (int x = 0; x < (PIXELS - 1) * stride + width; x++) {
        ivec factors[DOT_FACTORS];

        zip_taps(factors, input, offsets);
        STEP_BY(input, step);
        FOR_EACH_PIXEL
        {
            int tap = x - pixel * stride;

            if (tap >= 0 && tap < width) {
                FOR_EACH_VECTOR {
                    sums[pixel][v] = ivec_dot_at(sums[pixel][v], factors[v],
                                                 weights + (tap * DOT_FACTORS + v) * BYTES);
                }
            }
        }
    }
}

#define PICK_PAIRS(i, blocks) ((i) / 2 % (blocks)*4 + (i) % 2)

INLINE void store_bytes(const struct block *block, const ivec sums[DOT_FACTORS], uint8_t *to,
                        int64_t count)
{
    ivec rounded[DOT_FACTORS];

    FOR_EACH_VECTOR {
        rounded[v] = rounding_round(&block->rounding, scaling_apply(&block->scalings[v], sums[v]));
    }
    ivec bytes = (ivec)rounding_narrow(&block->rounding, rounded[0], rounded[1],
                                       rounded[2 % DOT_FACTORS], rounded[3 % DOT_FACTORS]);

    if (DOT_FACTORS == 2) {
        bytes = VEC_PICK(bytes, bytes, PICK_PAIRS, LANES / 4);
    }
    if (count >= BLOCK) {
        bvec_store_part(to, (bvec)bytes, 0, BYTES / BLOCK);
    } else {
        bvec_store_up_to(to, (bvec)bytes, count);
    }
}

__attribute__((noinline)) static void store_floats(const struct block *block, const ivec *sums,
                                                   int64_t row, int64_t count)
{
    const struct int8_rows *output = &block->args->sink.output;

    for (int64_t pixel = 0; pixel < count; pixel++, sums += DOT_FACTORS) {
        float *to = (float *)output->data + (row + pixel) * output->pitch + block->channel;
        float lanes[BLOCK];

        FOR_EACH_VECTOR {
            vec_store(lanes + v * LANES, scaling_apply(&block->scalings[v], sums[v]));
        }
        UNROLL
        for (int channel = 0; channel < BLOCK; channel += 4) {
            memcpy(to + channel, lanes + int8_block_place(LANES, DOT_FACTORS, channel),
                   4 * sizeof *to);
        }
    }
}

/* `count` pixels exist, which may be more than a strip has. */
INLINE void run_strip(int width, int stride, const struct block *block, const char *input,
                      int64_t row, int64_t count)
{
    const struct int8_depthwise_args *args = block->args;
    strip_sums sums;

    FOR_EACH_PIXEL
    {
        FOR_EACH_VECTOR {
            sums[pixel][v] = block->scalings[v].start;
        }
    }
    for (int64_t group = 0; group < args->groups; group++) {
        add_group(width, stride, sums, input, args->pixel_step, args->offsets + group * DOT_FACTORS,
                  block->weights + group * width * DOT_FACTORS * BYTES);
    }
    if (args->sink.output.floats) {
        ivec copy[PIXELS * DOT_FACTORS];

        FOR_EACH_PIXEL
        {
            FOR_EACH_VECTOR {
                copy[pixel * DOT_FACTORS + v] = sums[pixel][v];
            }
        }
        store_floats(block, copy, row, least(count, PIXELS));
        return;
    }
    int64_t pitch = args->sink.output.pitch;
    int64_t channels = args->channels - block->channel;
    uint8_t *output = (uint8_t *)args->sink.output.data + row * pitch + block->channel;

    FOR_EACH_PIXEL
    {
        if (pixel < count) {
            store_bytes(block, sums[pixel], output + pixel * pitch, channels);
        }
    }
}

INLINE void run_lines(int width, int stride, const struct block *block)
{
    const struct int8_depthwise_args *args = block->args;

    for (int64_t line = 0; line < args->lines; line++) {
        const char *input =
            args->input + line * args->line_step + block->channel * (4 / DOT_FACTORS);

        for (int64_t x = 0; x < args->pixels; x += PIXELS) {
            run_strip(width, stride, block, input + x * stride * args->pixel_step,
                      line * args->pixels + x, args->pixels - x);
        }
    }
}

#define EACH_WINDOW(X) X(1, 1) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1) X(7, 2)
#define DEFINE_WINDOW(width, stride)                                                               \
    static void lines_##width##_##stride(const struct block *block)                                \
    {                                                                                              \
        run_lines(width, stride, block);                                                           \
    }
#define NAME_WINDOW(width, stride) [(width) / 2][(stride)-1] = lines_##width##_##stride,

EACH_WINDOW(DEFINE_WINDOW)

static void (*const windows[4][2])(const struct block *) = {EACH_WINDOW(NAME_WINDOW)};

void int8_depthwise_ukernel(const struct int8_depthwise_args *args)
{
    const struct int8_sink *sink = &args->sink;
    struct block block;

    block.rounding = rounding_for(&sink->output, sink->low, sink->high);
    block.args = args;
    block.weights = args->weights;
    for (block.channel = 0; block.channel < args->channels; block.channel += BLOCK) {
        FOR_EACH_VECTOR {
            block.scalings[v] = scaling_for(args->parameters, block.channel + v * LANES,
                                            sink->input, block.rounding.inverse);
        }
        windows[args->width / 2][args->stride - 1](&block);
        block.weights += args->groups * args->width * DOT_FACTORS * BYTES;
    }
}

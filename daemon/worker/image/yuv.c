/* As in OpenCV, four pixels share their chroma, and luma below black counts as black. */
#include "daemon/worker/image/yuv.h"

#include <math.h>
#include <string.h>

#include "daemon/worker/image/lanes.h"

enum {
    FRACTION_BITS = 16,
    NEUTRAL = 128, /* chroma */
};

struct yuv_matrix {
    int32_t black;
    int32_t luma;
    int32_t u[3]; /* for red, green and blue */
    int32_t v[3];
};

static int32_t fixed(double value)
{
    return (int32_t)lround(value * (1 << FRACTION_BITS));
}

/* From the shares that red and blue have in the luma. */
static struct yuv_matrix matrix_of(const struct frame_layout *layout)
{
    double red = layout->bt709 ? 0.2126 : 0.299;
    double blue = layout->bt709 ? 0.0722 : 0.114;
    double green = 1 - red - blue;
    double gain = layout->full_range ? 2 : 2 * 255.0 / 224;

    return (struct yuv_matrix){
        .black = layout->full_range ? 0 : 16,
        .luma = fixed(layout->full_range ? 1 : 255.0 / 219),
        .u = {0, fixed(-gain * (1 - blue) * blue / green), fixed(gain * (1 - blue))},
        .v = {fixed(gain * (1 - red)), fixed(-gain * (1 - red) * red / green), 0},
    };
}

/* A lane holds the luma of four pixels, or their two pairs of U and V. */
INLINE void convert_vector(const struct yuv_matrix *matrix, const uint8_t *luma,
                           const uint8_t *pairs, int u_place, uint8_t *to, int64_t channel_stride,
                           size_t size)
{
    words levels = {0};
    words chroma = {0};
    words channels[3] = {{0}};

    memcpy(&levels, luma, size);
    memcpy(&chroma, pairs, size + size % 2);
    _Pragma("GCC unroll 4") for (int k = 0; k < 4; k++)
    {
        lanes u = (lanes)(chroma >> 8 * (k / 2 * 2 + u_place) & 0xff) - NEUTRAL;
        lanes v = (lanes)(chroma >> 8 * (k / 2 * 2 + !u_place) & 0xff) - NEUTRAL;
        lanes y = (lanes)(levels >> 8 * k & 0xff) - matrix->black;

        y = (y & ~(y >> 31)) * matrix->luma + (1 << (FRACTION_BITS - 1));
        lanes sums[] = {y + v * matrix->v[0], y + (u * matrix->u[1] + v * matrix->v[1]),
                        y + u * matrix->u[2]};
        _Pragma("GCC unroll 3") for (int channel = 0; channel < 3; channel++)
        {
            channels[channel] |= LANES_TO_BYTES(sums[channel] >> FRACTION_BITS) << 8 * k;
        }
    }
    _Pragma("GCC unroll 3") for (int channel = 0; channel < 3; channel++)
    {
        memcpy(to + channel * channel_stride, &channels[channel], size);
    }
}

/* `x` is even, and `size` at most a vector. */
INLINE void convert_run(const struct picture *frame, const struct yuv_matrix *matrix, int64_t x,
                        int64_t y, uint8_t *to, int64_t channel_stride, size_t size)
{
    const struct frame_layout *layout = &frame->frame;
    const uint8_t *luma = frame->file + y * layout->stride + x;
    const uint8_t *row = frame->file + y / 2 * layout->chroma_stride;
    uint8_t pairs[VECTOR];

    if (layout->interleaved) {
        int u_place = layout->chroma[0] > layout->chroma[1];

        convert_vector(matrix, luma, row + layout->chroma[u_place] + x, u_place, to, channel_stride,
                       size);
        return;
    }
    const uint8_t *u = row + layout->chroma[0] + x / 2;
    const uint8_t *v = row + layout->chroma[1] + x / 2;
    for (size_t i = 0; i < (size + 1) / 2; i++) {
        pairs[2 * i] = u[i];
        pairs[2 * i + 1] = v[i];
    }
    convert_vector(matrix, luma, pairs, 0, to, channel_stride, size);
}

/* `start` is where `to` lies in the frame. Taps come in the order of their rows. */
INLINE void convert(const struct picture *frame, const int64_t *start, struct raster to,
                    const struct resize_tap *taps, int64_t count)
{
    struct yuv_matrix matrix = matrix_of(&frame->frame);
    int64_t width = to.size[AXIS_X];

    for (int64_t i = 0, row = 0; i < (taps ? count : 1); i++) {
        int64_t end = taps ? taps[i].first + taps[i].count : to.size[AXIS_Y];

        while (taps && end > taps[i].first && taps[i].weights[end - 1 - taps[i].first] == 0) {
            end--;
        }
        for (row = taps && taps[i].first > row ? taps[i].first : row; row < end; row++) {
            uint8_t *target = to.data + row * to.stride[AXIS_Y];
            int64_t x = 0;

            for (; x + VECTOR <= width; x += VECTOR) {
                convert_run(frame, &matrix, start[AXIS_X] + x, start[AXIS_Y] + row, target + x,
                            to.channel_stride, VECTOR);
            }
            if (x < width) {
                convert_run(frame, &matrix, start[AXIS_X] + x, start[AXIS_Y] + row, target + x,
                            to.channel_stride, (size_t)(width - x));
            }
        }
    }
}

TARGET_AVX2 static void convert_avx2(const struct picture *frame, const int64_t *start,
                                     struct raster to, const struct resize_tap *taps, int64_t count)
{
    convert(frame, start, to, taps, count);
}

struct raster yuv_luma(const struct picture *frame)
{
    const struct frame_layout *layout = &frame->frame;

    return (struct raster){
        (uint8_t *)frame->file, {layout->width, layout->height}, {1, layout->stride}, 3, 0};
}

struct raster yuv_convert(const struct picture *frame, struct raster part, uint8_t *memory,
                          const struct resize_tap *taps, int64_t count, uint64_t cpu_features)
{
    int64_t offset = part.data - frame->file;
    int64_t odd = offset % frame->frame.stride % 2;
    int64_t start[] = {offset % frame->frame.stride - odd, offset / frame->frame.stride};
    int64_t width = part.size[AXIS_X] + odd;
    struct raster to = {NULL, {width, part.size[AXIS_Y]}, {1, 3 * width}, 3, width};

    to.data = memory;
    if (cpu_features & OPD_CPU_AVX2) {
        convert_avx2(frame, start, to, taps, count);
    } else {
        convert(frame, start, to, taps, count);
    }
    return raster_slice(to, AXIS_X, odd, part.size[AXIS_X]);
}

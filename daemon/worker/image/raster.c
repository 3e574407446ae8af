#include "daemon/worker/image/raster.h"

#include <inttypes.h>

#include "proto/tensor/copy.h"

struct raster raster_orient(struct raster raster, int orientation)
{
    int turn = (orientation - 1) % 4;

    if (orientation >= 5) {
        raster = raster_transpose(raster);
    }
    if (turn == 1 || turn == 2) {
        raster = raster_flip(raster, AXIS_X);
    }
    return turn >= 2 ? raster_flip(raster, AXIS_Y) : raster;
}

static opd_tensor tensor_of(struct raster raster)
{
    return (opd_tensor){
        .dtype = OPD_UINT8,
        .rank = 3,
        .shape = {raster.size[AXIS_Y], raster.size[AXIS_X], raster.channels},
        .strides = {raster.stride[AXIS_Y], raster.stride[AXIS_X], raster.channel_stride},
    };
}

void raster_copy(struct raster to, struct raster from)
{
    opd_tensor target = tensor_of(to);
    opd_tensor source = tensor_of(from);
    struct copy copy;

    copy_init(&copy, &target, &source);
    copy_run(&copy, to.data, from.data, 0, 1);
}

void raster_flatten(struct raster raster, const uint8_t *background)
{
    int64_t channels = raster.channels;

    for (int64_t i = 0; i < raster.size[AXIS_X] * raster.size[AXIS_Y]; i++) {
        const uint8_t *pixel = raster.data + i * (channels + 1);
        unsigned alpha = pixel[channels];

        for (int64_t channel = 0; channel < channels; channel++) {
            unsigned sum = pixel[channel] * alpha + background[channel] * (255 - alpha);

            raster.data[i * channels + channel] = (uint8_t)((sum + 127) / 255);
        }
    }
}

struct raster raster_gray(struct raster rgb, uint8_t *memory)
{
    /* ITU-R BT.601, in 16-bit fractions. */
    enum {
        RED = 19595,
        GREEN = 38470,
        BLUE = 7471
    };
    bool turned = imaxabs(rgb.stride[AXIS_X]) > imaxabs(rgb.stride[AXIS_Y]);
    struct raster from = turned ? raster_transpose(rgb) : rgb;
    struct raster gray = raster_dense(memory, from.size, 1);

    for (int64_t y = 0; y < from.size[AXIS_Y]; y++) {
        for (int64_t x = 0; x < from.size[AXIS_X]; x++) {
            const uint8_t *red = from.data + y * from.stride[AXIS_Y] + x * from.stride[AXIS_X];
            int sum = RED * red[0] + GREEN * red[from.channel_stride] +
                      BLUE * red[2 * from.channel_stride];

            *memory++ = (uint8_t)((sum + (1 << 15)) >> 16);
        }
    }
    return turned ? raster_transpose(gray) : gray;
}

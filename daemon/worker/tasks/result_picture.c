#include "daemon/worker/tasks/result_picture.h"

#include <inttypes.h>
#include <png.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"

enum {
    PALETTE_COLORS = 256
};

static const struct {
    size_t bytes;
    int64_t channels; /* 0 for a tensor without that axis */
    png_uint_32 format;
} kinds[] = {
    [RESULT_GRAY] = {1, 1, PNG_FORMAT_GRAY},
    [RESULT_RGB] = {3, 3, PNG_FORMAT_RGB},
    [RESULT_RGBA] = {4, 4, PNG_FORMAT_RGBA},
    [RESULT_CLASSES] = {1, 0, PNG_FORMAT_RGB_COLORMAP},
    [RESULT_MANY_CLASSES] = {2, 0, PNG_FORMAT_LINEAR_Y},
};

static size_t count_pixels(const struct result_picture *picture)
{
    return size_multiply((size_t)picture->size[AXIS_X], (size_t)picture->size[AXIS_Y]);
}

opd_status result_picture_begin(struct result_picture *picture, const struct task_sample *sample,
                                opd_error *error)
{
    size_t bytes = size_multiply(count_pixels(picture), kinds[picture->pixels].bytes);

    if (bytes > sample->max_bytes) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "a result of %" PRId64 "x%" PRId64
                        " pixels takes %zu bytes; the limit is %zu (--max-request-bytes)",
                        picture->size[AXIS_X], picture->size[AXIS_Y], bytes, sample->max_bytes);
    }
    picture->data = memory_allocate(bytes);
    return picture->data ? OPD_OK : FAIL_NO_MEMORY(error);
}

opd_status result_picture_copy_source(struct result_picture *picture, enum result_pixels pixels,
                                      const struct task_sample *sample, opd_error *error)
{
    struct raster source;

    if (!sample->source) {
        return OPD_FAIL(
            error, OPD_INVALID_ARGUMENT,
            "the result is made from the request's own picture, so it needs an image or "
            "pixels, and no tensor");
    }
    if (samples_open_source(sample->source, sample->in_source, &source, error)) {
        return error->status;
    }
    *picture = (struct result_picture){pixels, {source.size[AXIS_X], source.size[AXIS_Y]}, NULL};
    if (result_picture_begin(picture, sample, error)) {
        return error->status;
    }
    uint8_t *to = picture->data;
    int64_t step = source.channels == 1 ? 0 : source.channel_stride;
    for (int64_t y = 0; y < source.size[AXIS_Y]; y++) {
        for (int64_t x = 0; x < source.size[AXIS_X]; x++, to += kinds[pixels].bytes) {
            const uint8_t *from =
                source.data + x * source.stride[AXIS_X] + y * source.stride[AXIS_Y];

            for (int64_t channel = 0; channel < 3; channel++) {
                to[channel] = from[channel * step];
            }
        }
    }
    if (sample->in_source + 1 == sample->source->picture->samples) {
        samples_close_source(sample->source);
    }
    return OPD_OK;
}

/* That of PASCAL VOC, which deals an index's bits out to red, green and blue from the top down. */
static void make_palette(uint8_t palette[PALETTE_COLORS][3])
{
    for (int index = 0; index < PALETTE_COLORS; index++) {
        for (int bit = 0; bit < 8; bit++) {
            palette[index][bit % 3] |= (uint8_t)((index >> bit & 1) << (7 - bit / 3));
        }
    }
}

static opd_status pack_png(const struct result_picture *picture, struct pack *results,
                           opd_error *error)
{
    uint8_t palette[PALETTE_COLORS][3] = {0};
    png_image image = {
        .version = PNG_IMAGE_VERSION,
        .width = (png_uint_32)picture->size[AXIS_X],
        .height = (png_uint_32)picture->size[AXIS_Y],
        .format = kinds[picture->pixels].format,
        .flags = PNG_IMAGE_FLAG_FAST,
        .colormap_entries = PALETTE_COLORS,
    };
    png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
    void *file = memory_allocate(size);

    if (!file) {
        return FAIL_NO_MEMORY(error);
    }
    make_palette(palette);
    bool written = png_image_write_to_memory(&image, file, &size, 0, picture->data, 0, palette);
    void *to = written && memory_fits(size) ? pack_bin(results, NULL, size) : NULL;
    if (to) {
        memcpy(to, file, size);
    }
    memory_free(file);
    if (!written) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "cannot write the PNG file: %s", image.message);
    }
    return to ? OPD_OK : FAIL_NO_MEMORY(error);
}

static opd_status pack_tensor(const struct result_picture *picture, struct pack *results,
                              opd_error *error)
{
    int64_t shape[] = {picture->size[AXIS_Y], picture->size[AXIS_X],
                       kinds[picture->pixels].channels};
    bool wide = picture->pixels == RESULT_MANY_CLASSES;
    opd_tensor tensor;

    if (opd_tensor_init(&tensor, NULL, wide ? OPD_UINT16 : OPD_UINT8, shape[2] ? 3 : 2, shape,
                        OPD_CONTIGUOUS, error)) {
        return error->status;
    }
    size_t bytes = opd_tensor_bytes(&tensor);
    char *to = memory_fits(bytes) ? pack_dense_tensor(results, NULL, &tensor) : NULL;
    if (!to) {
        return FAIL_NO_MEMORY(error);
    }
    memcpy(to, picture->data, bytes);
    return OPD_OK;
}

opd_status result_picture_finish(struct result_picture *picture, const struct task_sample *sample,
                                 struct pack *results, opd_error *error)
{
    opd_status status =
        (sample->options->request->png ? pack_png : pack_tensor)(picture, results, error);

    memory_free(picture->data);
    picture->data = NULL;
    return status;
}

/* Decodes PNG files with libpng. */
#include <png.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/registry/thread_pool.h"
#include "daemon/worker/image/decode.h"

/* What a row may take of the file beyond twice its size at 16 bits. libpng would otherwise inflate
 * any amount of data that follows the last row, only to drop it. */
enum {
    ROW_SLACK = 256 << 10,
};

struct decoder {
    png_structp png;
    png_infop info;
    const struct picture *picture;
    size_t offset;
    size_t row_end;  /* the offset that the current row must not pass */
    size_t channels; /* with any alpha; 0 until the rows begin */
    int64_t pixels_left;
    bool bad_checksum; /* of a chunk of pixels */
    bool irregular;    /* the stream of pixels did not end as it should */
    opd_error error;
};

static void on_error(png_structp png, png_const_charp text)
{
    struct decoder *decoder = png_get_error_ptr(png);

    opd_error_set(&decoder->error, OPD_INVALID_ARGUMENT, "cannot decode the PNG file: %s", text);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, png_const_charp text)
{
    struct decoder *decoder = png_get_error_ptr(png);

    (void)text;
    if (decoder->channels > 0) {
        bool at_checksum = png_get_io_state(png) & PNG_IO_CHUNK_CRC;

        *(at_checksum ? &decoder->bad_checksum : &decoder->irregular) = true;
    }
}

static void on_read(png_structp png, png_bytep to, size_t size)
{
    struct decoder *decoder = png_get_io_ptr(png);
    size_t left = decoder->picture->file_size - decoder->offset;

    if (size > left) {
        opd_error_set(&decoder->error, OPD_INVALID_ARGUMENT,
                      "the PNG file is cut off: it ends before its last pixel");
        png_longjmp(png, 1);
    }
    if (decoder->offset > decoder->row_end) {
        png_error(png, "it holds far more data than pixels");
    }
    memcpy(to, decoder->picture->file + decoder->offset, size);
    decoder->offset += size;
    /* So that libpng uses all that there is before it asks for more. */
    png_set_compression_buffer_size(png, size_max(size_min(left - size, PNG_ZBUF_SIZE), 1));
}

/* libpng stores the row next, and only then looks at what follows it. */
// NOLINTNEXTLINE(readability-non-const-parameter): the type is libpng's.
static void on_row(png_structp png, png_row_infop row, png_bytep pixels)
{
    struct decoder *decoder = png_get_io_ptr(png);

    (void)pixels;
    decoder->pixels_left -= row->width;
}

static opd_status read_pixels(struct decoder *decoder, const uint8_t *background,
                              struct raster *raster)
{
    const struct image_header *header = &decoder->picture->header;
    png_structp png = decoder->png;

    png_set_read_fn(png, decoder, on_read);
    /* Text, profiles and all else but pixels, palette and transparency are never inflated. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_read_info(png, decoder->info);

    int64_t size[] = {png_get_image_width(png, decoder->info),
                      png_get_image_height(png, decoder->info)};
    if (size[AXIS_X] != header->width || size[AXIS_Y] != header->height) {
        png_error(png, "its size is not clear");
    }
    png_set_expand(png);
    png_set_scale_16(png);
    if (background[0] != background[1] || background[0] != background[2]) {
        png_set_gray_to_rgb(png);
    }
    int passes = png_set_interlace_handling(png);
    png_set_read_user_transform_fn(png, on_row);
    png_set_crc_action(png, PNG_CRC_WARN_USE, PNG_CRC_NO_CHANGE);
    png_read_update_info(png, decoder->info);

    size_t pitch = png_get_rowbytes(png, decoder->info);
    decoder->channels = png_get_channels(png, decoder->info);
    *raster = raster_dense(memory_allocate(pitch * (size_t)size[AXIS_Y]), size,
                           decoder->channels < 3 ? 1 : 3);
    if (!raster->data) {
        return FAIL_NO_MEMORY(&decoder->error);
    }
    for (int pass = 0; pass < passes; pass++) {
        for (size_t row = 0; row < (size_t)size[AXIS_Y]; row++) {
            decoder->row_end = decoder->offset + 4 * pitch + ROW_SLACK;
            png_read_row(png, raster->data + row * pitch, NULL);
            (void)thread_pool_kernel_checkpoint(NULL);
        }
    }
    return OPD_OK;
}

/* Owns nothing, so that a jump back to it loses nothing. */
static opd_status guard(struct decoder *decoder, const uint8_t *background, struct raster *raster)
{
    if (setjmp(png_jmpbuf(decoder->png))) {
        decoder->irregular = true;
        return decoder->pixels_left > 0 ? decoder->error.status : OPD_OK;
    }
    return read_pixels(decoder, background, raster);
}

opd_status decode_png(const struct picture *picture, const uint8_t *background,
                      struct raster *raster, opd_error *error)
{
    int64_t pixels = picture->header.width * picture->header.height;
    struct decoder decoder = {.picture = picture, .row_end = SIZE_MAX, .pixels_left = pixels};

    decoder.png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &decoder, on_error, on_warning);
    decoder.info = decoder.png ? png_create_info_struct(decoder.png) : NULL;
    opd_status status =
        decoder.info ? guard(&decoder, background, raster) : FAIL_NO_MEMORY(&decoder.error);
    png_destroy_read_struct(&decoder.png, &decoder.info, NULL);
    if (status) {
        *error = decoder.error;
        return status;
    }
    /* A stream that ends as it should has passed zlib's own checksum, which clears the pixels. */
    if (decoder.bad_checksum && decoder.irregular) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "cannot decode the PNG file: its pixels fail their checksum");
    }
    if (decoder.channels > (size_t)raster->channels) {
        raster_flatten(*raster, background);
    }
    return OPD_OK;
}

/* Decodes JPEG files with libjpeg-turbo. */
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include <jerror.h>

#include "daemon/base/memory.h"
#include "daemon/worker/image/decode.h"

enum {
    /* Encoders write about ten. Each scan is a pass over the whole picture, for a few bytes. */
    MOST_SCANS = 100,
    ROWS_AT_ONCE = 16,
};

struct decoder {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jmp_buf failure;
    bool exhausted; /* the file has ended without its end marker */
    opd_error *error;
};

static opd_status cut_off(opd_error *error)
{
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                    "the JPEG file is cut off: it ends before its last pixel");
}

static void on_error(j_common_ptr jpeg)
{
    struct decoder *decoder = jpeg->client_data;
    char text[JMSG_LENGTH_MAX];

    jpeg->err->format_message(jpeg, text);
    if (jpeg->err->msg_code == JERR_OUT_OF_MEMORY) {
        (void)FAIL_NO_MEMORY(decoder->error);
    } else if (decoder->exhausted) {
        (void)cut_off(decoder->error);
    } else {
        opd_error_set(decoder->error, OPD_INVALID_ARGUMENT, "cannot decode the JPEG file: %s",
                      text);
    }
    longjmp(decoder->failure, 1);
}

/* Where pixels are lost, libjpeg only warns and makes some up. Its other warnings are about habits
 * of real cameras, such as bytes between segments. */
static void on_message(j_common_ptr jpeg, int level)
{
    struct decoder *decoder = jpeg->client_data;
    int code = jpeg->err->msg_code;

    /* libjpeg supplies the end marker, and warns again if a Huffman code needed more. Arithmetic
     * coding reads zeros past any marker, so there a loss would not show. */
    decoder->exhausted |= code == JWRN_JPEG_EOF;
    if (code == JWRN_JPEG_EOF && !decoder->jpeg.arith_code) {
        return;
    }
    if (level < 0 && code != JWRN_EXTRANEOUS_DATA && code != JWRN_JFIF_MAJOR &&
        code != JWRN_ADOBE_XFORM && code != JWRN_NOT_SEQUENTIAL) {
        on_error(jpeg);
    }
}

/* A component gets its table when its first scan starts. */
static bool has_every_component(const struct jpeg_decompress_struct *jpeg)
{
    for (int i = 0; i < jpeg->num_components; i++) {
        if (!jpeg->comp_info[i].quant_table) {
            return false;
        }
    }
    return true;
}

static bool has_every_bit(const struct jpeg_decompress_struct *jpeg)
{
    for (int i = 0; jpeg->progressive_mode && i < jpeg->num_components * DCTSIZE2; i++) {
        if (jpeg->coef_bits[i / DCTSIZE2][i % DCTSIZE2] != 0) {
            return false;
        }
    }
    return has_every_component(jpeg);
}

/* Stops at the scan that completes the picture, so that what follows it cannot matter. An encoder
 * may leave bits out, but then only the end marker tells that from a loss. */
static opd_status read_scans(struct decoder *decoder)
{
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    int reached;

    do {
        reached = jpeg_consume_input(jpeg);
        if (jpeg->input_scan_number > MOST_SCANS) {
            return OPD_FAIL(decoder->error, OPD_TOO_LARGE,
                            "the JPEG file passes the limit of %d scans", MOST_SCANS);
        }
    } while (reached != JPEG_REACHED_EOI &&
             !(reached == JPEG_SCAN_COMPLETED && has_every_bit(jpeg)));
    if (reached == JPEG_REACHED_EOI && (decoder->exhausted || !has_every_component(jpeg))) {
        return cut_off(decoder->error);
    }
    (void)jpeg_start_output(jpeg, jpeg->input_scan_number);
    return OPD_OK;
}

/* In place. Files hold the inks inverted, as Adobe's programs began it: 255 is none. */
static void inks_to_rgb(uint8_t *pixels, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        unsigned black = pixels[4 * i + 3];

        for (size_t channel = 0; channel < 3; channel++) {
            pixels[3 * i + channel] = (uint8_t)((pixels[4 * i + channel] * black + 127) / 255);
        }
    }
}

static size_t coefficient_bytes(const struct jpeg_decompress_struct *jpeg)
{
    size_t blocks = 0;

    for (int i = 0; i < jpeg->num_components; i++) {
        blocks += (size_t)jpeg->comp_info[i].width_in_blocks * jpeg->comp_info[i].height_in_blocks;
    }
    return blocks * sizeof(JBLOCK);
}

static opd_status read_pixels(struct decoder *decoder, const struct picture *picture,
                              struct raster *raster)
{
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;

    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, picture->file, picture->file_size);
    (void)jpeg_read_header(jpeg, TRUE);
    if (jpeg->image_width != picture->header.width ||
        jpeg->image_height != picture->header.height || jpeg->out_color_space == JCS_UNKNOWN) {
        return OPD_FAIL(decoder->error, OPD_INVALID_ARGUMENT,
                        "cannot decode the JPEG file: its size or its colours are not clear");
    }
    jpeg->buffered_image = jpeg_has_multiple_scans(jpeg);
    /* libjpeg then keeps all the coefficients, in memory of its own. */
    if (jpeg->buffered_image && !memory_fits(coefficient_bytes(jpeg))) {
        return FAIL_NO_MEMORY(decoder->error);
    }
    (void)jpeg_start_decompress(jpeg);
    if (jpeg->buffered_image && read_scans(decoder)) {
        return decoder->error->status;
    }

    int64_t size[] = {jpeg->output_width, jpeg->output_height};
    size_t pitch = (size_t)jpeg->output_width * (size_t)jpeg->output_components;
    *raster = raster_dense(memory_allocate(pitch * jpeg->output_height), size,
                           jpeg->output_components == 1 ? 1 : 3);
    if (!raster->data) {
        return FAIL_NO_MEMORY(decoder->error);
    }
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW rows[ROWS_AT_ONCE];
        JDIMENSION count = 0;

        for (; count < ROWS_AT_ONCE && jpeg->output_scanline + count < jpeg->output_height;
             count++) {
            rows[count] = raster->data + (jpeg->output_scanline + count) * pitch;
        }
        (void)jpeg_read_scanlines(jpeg, rows, count);
    }
    if (jpeg->out_color_space == JCS_CMYK) {
        inks_to_rgb(raster->data, (size_t)jpeg->output_width * jpeg->output_height);
    }
    return OPD_OK;
}

/* Owns nothing, so that a jump back to it loses nothing. */
static opd_status guard(struct decoder *decoder, const struct picture *picture,
                        struct raster *raster)
{
    if (setjmp(decoder->failure)) {
        return decoder->error->status;
    }
    return read_pixels(decoder, picture, raster);
}

opd_status decode_jpeg(const struct picture *picture, struct raster *raster, opd_error *error)
{
    struct decoder decoder = {.error = error};

    decoder.jpeg.client_data = &decoder;
    decoder.jpeg.err = jpeg_std_error(&decoder.errors);
    decoder.errors.error_exit = on_error;
    decoder.errors.emit_message = on_message;
    opd_status status = guard(&decoder, picture, raster);
    jpeg_destroy_decompress(&decoder.jpeg);
    return status;
}

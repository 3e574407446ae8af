/* Decodes JPEG files with libjpeg-turbo. */
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include <jerror.h>

#include "daemon/base/memory.h"
#include "daemon/registry/thread_pool.h"
#include "daemon/worker/image/decode.h"

enum {
    /* Encoders write about ten. Each scan is a pass over the whole picture, for a few bytes. */
    MOST_SCANS = 100,
    ROWS_AT_ONCE = 16,
    LEAST_SHARED_PIXELS = 1 << 19, /* that are worth a second thread */
};

struct decoder {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jmp_buf failure;
    bool exhausted; /* the file has ended without its end marker */
    opd_error *error;

    const struct picture *picture;
    const struct raster *raster;
    JDIMENSION first; /* its rows */
    JDIMENSION end;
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

static opd_status start(struct decoder *decoder)
{
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    const struct picture *picture = decoder->picture;

    jpeg->client_data = decoder;
    jpeg->err = jpeg_std_error(&decoder->errors);
    decoder->errors.error_exit = on_error;
    decoder->errors.emit_message = on_message;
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
    return jpeg->buffered_image ? read_scans(decoder) : OPD_OK;
}

static opd_status read_rows(struct decoder *decoder)
{
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    size_t pitch = (size_t)jpeg->output_width * (size_t)jpeg->output_components;

    if (decoder->first > 0) {
        (void)jpeg_skip_scanlines(jpeg, decoder->first);
    }
    while (jpeg->output_scanline < decoder->end) {
        JSAMPROW rows[ROWS_AT_ONCE];
        JDIMENSION count = 0;

        for (; count < ROWS_AT_ONCE && jpeg->output_scanline + count < decoder->end; count++) {
            rows[count] = decoder->raster->data + (jpeg->output_scanline + count) * pitch;
        }
        (void)jpeg_read_scanlines(jpeg, rows, count);
        (void)thread_pool_kernel_checkpoint(NULL);
    }
    return OPD_OK;
}

/* Owns nothing, so that a jump back to it loses nothing. */
static opd_status guard(struct decoder *decoder, opd_status (*step)(struct decoder *decoder))
{
    if (setjmp(decoder->failure)) {
        return decoder->error->status;
    }
    return step(decoder);
}

static void read_band(void *decoders, size_t index)
{
    (void)guard((struct decoder *)decoders + index, read_rows);
}

/* A second decoder must read the Huffman codes above its rows too, but skips the rest of the work
 * on them. The cut lies where both take equally long, for which the file's size tells the codes'
 * share. */
static JDIMENSION find_cut(const opd_host *host, const struct decoder *decoder)
{
    const struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    double pixels = (double)jpeg->output_width * jpeg->output_height;
    double codes = (double)decoder->picture->file_size + pixels / 15;
    double share = codes / (codes + pixels / 4);
    JDIMENSION block = (JDIMENSION)jpeg->max_v_samp_factor * DCTSIZE;
    JDIMENSION cut = (JDIMENSION)(jpeg->output_height / (2 - share)) / block * block;

    if (!host || host->threads < 2 || pixels < LEAST_SHARED_PIXELS || jpeg->buffered_image ||
        jpeg->arith_code || cut < 2 * block) {
        return jpeg->output_height;
    }
    return cut;
}

static opd_status read_pixels(const opd_host *host, struct decoder *decoders, struct raster *raster)
{
    const struct jpeg_decompress_struct *jpeg = &decoders[0].jpeg;
    int64_t size[] = {jpeg->output_width, jpeg->output_height};
    size_t pixels = (size_t)jpeg->output_width * jpeg->output_height;
    opd_error *error = decoders[0].error;

    *raster = raster_dense(memory_allocate(pixels * (size_t)jpeg->output_components), size,
                           jpeg->output_components == 1 ? 1 : 3);
    if (!raster->data) {
        return FAIL_NO_MEMORY(error);
    }
    decoders[0].end = decoders[1].first = find_cut(host, decoders);
    decoders[1].end = jpeg->output_height;
    if (decoders[1].first == decoders[1].end) {
        read_band(decoders, 0);
    } else if (guard(&decoders[1], start) == OPD_OK) {
        host->parallel(host, 2, read_band, decoders);
    }
    if (!error->status && decoders[1].error->status) {
        *error = *decoders[1].error;
    }
    if (!error->status && jpeg->out_color_space == JCS_CMYK) {
        inks_to_rgb(raster->data, pixels);
    }
    return error->status;
}

opd_status decode_jpeg(const opd_host *host, const struct picture *picture, struct raster *raster,
                       opd_error *error)
{
    opd_error errors[2] = {0};
    struct decoder decoders[] = {{.error = &errors[0], .picture = picture, .raster = raster},
                                 {.error = &errors[1], .picture = picture, .raster = raster}};

    if (guard(decoders, start) || read_pixels(host, decoders, raster)) {
        *error = errors[0];
    }
    jpeg_destroy_decompress(&decoders[0].jpeg);
    jpeg_destroy_decompress(&decoders[1].jpeg);
    return errors[0].status;
}

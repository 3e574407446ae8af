/* Decodes WebP files with libwebp. Of an animation it takes the first frame. */
#include <string.h>
#include <webp/demux.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/registry/thread_pool.h"
#include "daemon/worker/image/decode.h"

enum {
    CHECKPOINT_BYTES = 32 << 10 /* of the file */
};

static opd_status refuse(VP8StatusCode code, opd_error *error)
{
    if (code == VP8_STATUS_OUT_OF_MEMORY) {
        return FAIL_NO_MEMORY(error);
    }
    if (code == VP8_STATUS_SUSPENDED || code == VP8_STATUS_NOT_ENOUGH_DATA) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the WebP file is cut off: it ends before its last pixel");
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "cannot decode the WebP file: it is corrupt");
}

/* `to` has 3 channels, or 4 with alpha, and libwebp refuses pixels that would not fit in it. */
static VP8StatusCode read_pixels(WebPData data, struct raster to)
{
    int64_t stride = to.stride[AXIS_Y];
    size_t bytes = (size_t)((to.size[AXIS_Y] - 1) * stride + to.size[AXIS_X] * to.channels);
    WebPIDecoder *decoder =
        WebPINewRGB(to.channels == 4 ? MODE_RGBA : MODE_RGB, to.data, bytes, (int)stride);
    VP8StatusCode code = decoder ? VP8_STATUS_SUSPENDED : VP8_STATUS_OUT_OF_MEMORY;

    for (size_t given = 0; code == VP8_STATUS_SUSPENDED && given < data.size;) {
        given = size_min(given + CHECKPOINT_BYTES, data.size);
        code = WebPIUpdate(decoder, data.bytes, given);
        (void)thread_pool_kernel_checkpoint(NULL);
    }
    WebPIDelete(decoder);
    return code;
}

/* An animation's frame may leave some of the canvas transparent. */
static VP8StatusCode read_frame(const struct picture *picture, const WebPIterator *frame,
                                const uint8_t *background, struct raster *raster)
{
    int64_t size[] = {picture->header.width, picture->header.height};
    struct rectangle part = {{frame->x_offset, frame->y_offset}, {frame->width, frame->height}};
    WebPBitstreamFeatures file;
    WebPBitstreamFeatures own;
    VP8StatusCode code = WebPGetFeatures(picture->file, picture->file_size, &file);

    code = code ? code : WebPGetFeatures(frame->fragment.bytes, frame->fragment.size, &own);
    if (code) {
        return code;
    }
    bool covers = frame->width == size[AXIS_X] && frame->height == size[AXIS_Y];
    if (own.width != frame->width || own.height != frame->height ||
        frame->x_offset + frame->width > size[AXIS_X] ||
        frame->y_offset + frame->height > size[AXIS_Y]) {
        return VP8_STATUS_BITSTREAM_ERROR;
    }
    struct raster canvas = raster_dense(NULL, size, file.has_alpha ? 4 : 3);
    canvas.data = memory_allocate(raster_bytes(canvas));
    *raster = raster_dense(canvas.data, size, 3);
    if (!canvas.data) {
        return VP8_STATUS_OUT_OF_MEMORY;
    }
    if (!covers) {
        memset(canvas.data, 0, raster_bytes(canvas));
    }
    code = read_pixels(frame->fragment, raster_crop(canvas, part));
    if (!code && file.has_alpha) {
        raster_flatten(*raster, background);
    }
    return code;
}

opd_status decode_webp(const struct picture *picture, const uint8_t *background,
                       struct raster *raster, opd_error *error)
{
    WebPDemuxState state;
    WebPDemuxer *demuxer = WebPDemuxPartial(&(WebPData){picture->file, picture->file_size}, &state);
    VP8StatusCode code = state == WEBP_DEMUX_PARSE_ERROR || state == WEBP_DEMUX_DONE
                             ? VP8_STATUS_BITSTREAM_ERROR
                             : VP8_STATUS_NOT_ENOUGH_DATA;
    WebPIterator frame;

    if (WebPDemuxGetFrame(demuxer, 1, &frame)) {
        code = frame.complete ? read_frame(picture, &frame, background, raster) : code;
        WebPDemuxReleaseIterator(&frame);
    }
    WebPDemuxDelete(demuxer);
    return code ? refuse(code, error) : OPD_OK;
}

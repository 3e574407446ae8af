#include "proto/messages/picture.h"

#include <inttypes.h>
#include <math.h>

#include "proto/util/text.h"

bool is_picture(const msgpack_object *object)
{
    return unpack_find(object, "image") || unpack_find(object, "pixels");
}

static opd_status read_frame(const struct frame_layout *layout, struct picture *picture,
                             opd_error *error)
{
    picture->frame = *layout;
    picture->header = (struct image_header){IMAGE_FRAME, layout->width, layout->height,
                                            .orientation = 1, .decoder_bytes = 3};
    return frame_check_bytes(layout, picture->file_size, error);
}

/* `frame` is NULL for a file that has its own header. */
static opd_status read_file(const msgpack_object *object, const struct frame_layout *frame,
                            size_t *inflated, struct picture *picture, opd_error *error)
{
    if (object->type != MSGPACK_OBJECT_BIN) {
        return unpack_mismatch("image", "a bin with the bytes of a file or a frame", object, error);
    }
    picture->file = (const uint8_t *)object->via.bin.ptr;
    picture->file_size = object->via.bin.size;
    if (frame ? read_frame(frame, picture, error)
              : image_header_read(&picture->header, picture->file, picture->file_size, inflated,
                                  error)) {
        return error->status;
    }
    bool turned = picture->header.orientation >= 5;
    picture->size[turned ? AXIS_Y : AXIS_X] = picture->header.width;
    picture->size[turned ? AXIS_X : AXIS_Y] = picture->header.height;
    picture->samples = 1;
    return OPD_OK;
}

/* Memory for the items of an array, which is there even if it has none. NULL on failure. */
static void *allocate_items(const char *key, const msgpack_object *list, uint32_t most, size_t size,
                            msgpack_zone *zone, opd_error *error)
{
    uint32_t count = list->via.array.size;

    if (count > most) {
        opd_error_set(error, OPD_TOO_LARGE, "%s has %" PRIu32 " entries; the limit is %" PRIu32,
                      key, count, most);
        return NULL;
    }
    void *items = msgpack_zone_malloc(zone, (count + 1) * size);
    if (!items) {
        opd_error_set(error, OPD_OVERLOADED, "out of memory while reading a request");
    }
    return items;
}

static opd_status read_image(const msgpack_object *object, const struct frame_layout *frame,
                             msgpack_zone *zone, size_t *inflated, struct picture *picture,
                             opd_error *error)
{
    if (object->type != MSGPACK_OBJECT_ARRAY) {
        return read_file(object, frame, inflated, picture, error);
    }
    const msgpack_object_array *list = &object->via.array;
    if (list->size == 1) {
        return read_file(list->ptr, frame, inflated, picture, error);
    }
    struct picture *files =
        allocate_items("image", object, PICTURE_MAX_FILES, sizeof *files, zone, error);
    if (!files) {
        return error->status;
    }
    for (uint32_t i = 0; i < list->size; i++) {
        files[i] = (struct picture){0};
        if (read_file(&list->ptr[i], frame, inflated, &files[i], error)) {
            return error_prefix(error, "file %" PRIu32 ": ", i);
        }
    }
    /* The size only shapes the sides that follow the picture, if there is no file to do so. */
    *picture = (struct picture){.files = files, .size = {1, 1}, .samples = list->size};
    return OPD_OK;
}

static opd_status check_pixels(struct picture *picture, opd_error *error)
{
    const opd_tensor *pixels = &picture->pixels;
    const int64_t *shape = pixels->shape;

    if (pixels->dtype != OPD_UINT8) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "pixels: expected uint8, got %s",
                        opd_dtype_name(pixels->dtype));
    }
    if (pixels->rank == 4 && (shape[1] == 1 || shape[1] == 3) && opd_tensor_bytes(pixels) > 0) {
        return OPD_OK;
    }
    opd_error_set(error, OPD_INVALID_ARGUMENT,
                  "pixels: expected a shape [N,C,H,W] that is not empty, with 1 or 3 channels; "
                  "got %s",
                  list_text(pixels->rank, shape).text);
    const int64_t *last = shape + (pixels->rank == 4);
    if ((pixels->rank == 3 || pixels->rank == 4) && (last[2] == 1 || last[2] == 3)) {
        int64_t logical[] = {pixels->rank == 4 ? shape[0] : 1, last[2], last[0], last[1]};

        error_append(error, "; for pixel-by-pixel data send shape %s with format \"channels_last\"",
                     list_text(4, logical).text);
        picture->fits_channels_last = true;
    }
    return OPD_INVALID_ARGUMENT;
}

static opd_status read_pixels(const msgpack_object *color, struct picture *picture,
                              opd_error *error)
{
    const int64_t *shape = picture->pixels.shape;

    if (check_pixels(picture, error)) {
        return error->status;
    }
    if (shape[1] == 1 && color && !unpack_equals(color, "gray")) {
        return unpack_mismatch("color", "\"gray\" for 1 channel", color, error);
    }
    /* There is no default, since a wrong guess would only make the results a little worse. */
    if (shape[1] == 3 && !unpack_equals(color, "rgb") && !unpack_equals(color, "bgr")) {
        return unpack_mismatch("color", "\"rgb\" or \"bgr\" for 3 channels", color, error);
    }
    picture->color = shape[1] == 1                 ? COLOR_GRAY
                     : unpack_equals(color, "rgb") ? COLOR_RGB
                                                   : COLOR_BGR;
    picture->samples = shape[0];
    picture->size[AXIS_X] = shape[3];
    picture->size[AXIS_Y] = shape[2];
    return OPD_OK;
}

/* For a number that is not negative. Halves go to the even pixel, as in Pillow's crop(). */
static int64_t nearest_pixel(double place)
{
    int64_t pixel = (int64_t)(place + 0.5);

    return pixel - ((double)pixel - place == 0.5 && pixel % 2);
}

/* Clips one axis of a box to the picture, and rounds both its edges. False if nothing is left. */
static bool fit_span(double start, double size, int64_t whole, int64_t *first, int64_t *count)
{
    double from = start > 0 ? start : 0;
    double to = start + size < (double)whole ? start + size : (double)whole;

    if (from >= to) {
        return false;
    }
    *first = nearest_pixel(from);
    *count = nearest_pixel(to) - *first;
    if (*count == 0) {
        *first = (int64_t)from;
        *count = 1;
    }
    return true;
}

static opd_status read_region(const msgpack_object *object, const int64_t *whole,
                              struct rectangle *region, opd_error *error)
{
    double box[4];

    if (object->type != MSGPACK_OBJECT_ARRAY || object->via.array.size != 4) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected an array [x,y,w,h] of 4 numbers");
    }
    for (int i = 0; i < 4; i++) {
        if (!unpack_double(&object->via.array.ptr[i], &box[i]) || !isfinite(box[i])) {
            return unpack_mismatch("[x,y,w,h]", "finite numbers of pixels",
                                   &object->via.array.ptr[i], error);
        }
    }
    for (int axis = 0; axis < 2; axis++) {
        if (!fit_span(box[axis], box[2 + axis], whole[axis], &region->start[axis],
                      &region->size[axis])) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "[x,y,w,h] is [%g,%g,%g,%g], which covers nothing of the %" PRId64
                            "x%" PRId64 " picture",
                            box[0], box[1], box[2], box[3], whole[AXIS_X], whole[AXIS_Y]);
        }
    }
    return OPD_OK;
}

static opd_status read_regions(const msgpack_object *list, msgpack_zone *zone,
                               struct picture *picture, opd_error *error)
{
    if (list->type != MSGPACK_OBJECT_ARRAY) {
        return unpack_mismatch("regions", "an array of [x,y,w,h]", list, error);
    }
    uint32_t count = list->via.array.size;
    if (picture->samples != 1) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "regions needs one picture, but the input holds %" PRId64,
                        picture->samples);
    }
    struct rectangle *regions =
        allocate_items("regions", list, PICTURE_MAX_REGIONS, sizeof *regions, zone, error);
    if (!regions) {
        return error->status;
    }
    for (uint32_t i = 0; i < count; i++) {
        if (read_region(&list->via.array.ptr[i], picture->size, &regions[i], error)) {
            return error_prefix(error, "region %" PRIu32 ": ", i);
        }
    }
    picture->regions = regions;
    picture->samples = count;
    return OPD_OK;
}

opd_status unpack_picture(const msgpack_object *object, enum tensor_source source, size_t max_bytes,
                          msgpack_zone *zone, size_t *inflated, struct picture *picture,
                          opd_error *error)
{
    enum {
        IMAGE,
        PIXELS,
        COLOR,
        REGIONS,
        FRAME,
        KEYS
    };
    static const char *const keys[] = {"image", "pixels", "color", "regions", "frame"};
    const msgpack_object *field[KEYS];
    struct frame_layout frame;

    *picture = (struct picture){0};
    if (unpack_fields(object, keys, KEYS, false, field, error)) {
        return error->status;
    }
    if (field[IMAGE] && (field[PIXELS] || field[COLOR])) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "\"%s\" does not go with \"image\"",
                        keys[field[PIXELS] ? PIXELS : COLOR]);
    }
    if (field[FRAME] && !field[IMAGE]) {
        return OPD_FAIL(
            error, OPD_INVALID_ARGUMENT,
            "\"frame\" describes the bytes of \"image\", and does not go with \"pixels\"");
    }
    if (field[FRAME] && frame_layout_read(&frame, unpack_string(field[FRAME], zone), error)) {
        return error->status;
    }
    if (!field[IMAGE] && unpack_tensor(field[PIXELS], source, max_bytes, &picture->pixels, error)) {
        return error_prefix(error, "pixels: ");
    }
    if (field[IMAGE]
            ? read_image(field[IMAGE], field[FRAME] ? &frame : NULL, zone, inflated, picture, error)
            : read_pixels(field[COLOR], picture, error)) {
        return error->status;
    }
    return field[REGIONS] ? read_regions(field[REGIONS], zone, picture, error) : OPD_OK;
}

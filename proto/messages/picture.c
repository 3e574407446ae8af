#include "proto/picture.h"

#include <inttypes.h>

#include "proto/text.h"

bool is_picture(const msgpack_object *object)
{
    return unpack_find(object, "image") || unpack_find(object, "pixels");
}

static opd_status read_image(const msgpack_object *object, struct picture *picture,
                             opd_error *error)
{
    if (object->type != MSGPACK_OBJECT_BIN) {
        return unpack_mismatch("image", "a bin with the bytes of a JPEG or PNG file", object,
                               error);
    }
    picture->file = (const uint8_t *)object->via.bin.ptr;
    picture->file_size = object->via.bin.size;
    if (image_header_read(&picture->header, picture->file, picture->file_size, error)) {
        return error->status;
    }
    bool turned = picture->header.orientation >= 5;
    picture->size[turned ? AXIS_Y : AXIS_X] = picture->header.width;
    picture->size[turned ? AXIS_X : AXIS_Y] = picture->header.height;
    picture->samples = 1;
    return OPD_OK;
}

static opd_status check_pixels(const opd_tensor *pixels, opd_error *error)
{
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
    }
    return OPD_INVALID_ARGUMENT;
}

static opd_status read_pixels(const msgpack_object *color, struct picture *picture,
                              opd_error *error)
{
    const int64_t *shape = picture->pixels.shape;

    if (check_pixels(&picture->pixels, error)) {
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

static opd_status read_region(const msgpack_object *object, const int64_t *whole,
                              struct rectangle *region, opd_error *error)
{
    int64_t numbers[4];

    if (object->type != MSGPACK_OBJECT_ARRAY || object->via.array.size != 4) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected an array [x,y,w,h] of 4 numbers");
    }
    for (int i = 0; i < 4; i++) {
        double number;

        if (!unpack_double(&object->via.array.ptr[i], &number) ||
            !(number >= INT32_MIN && number <= INT32_MAX) || number != (double)(int64_t)number) {
            return unpack_mismatch("[x,y,w,h]", "whole numbers of pixels",
                                   &object->via.array.ptr[i], error);
        }
        numbers[i] = (int64_t)number;
    }
    *region = (struct rectangle){{numbers[0], numbers[1]}, {numbers[2], numbers[3]}};
    for (int axis = 0; axis < 2; axis++) {
        if (region->start[axis] < 0 || region->size[axis] < 1 ||
            region->start[axis] + region->size[axis] > whole[axis]) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "[x,y,w,h] is %s, which is empty or reaches outside the %" PRId64
                            "x%" PRId64 " picture",
                            list_text(4, numbers).text, whole[AXIS_X], whole[AXIS_Y]);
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
    if (count == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "regions is empty; leave it out to take the whole picture");
    }
    if (count > PICTURE_MAX_REGIONS) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "regions has %" PRIu32 " entries; the limit is %d",
                        count, PICTURE_MAX_REGIONS);
    }
    if (picture->samples != 1) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "regions needs one picture, but pixels holds %" PRId64, picture->samples);
    }
    struct rectangle *regions = msgpack_zone_malloc(zone, count * sizeof *regions);
    if (!regions) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory while reading a request");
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
                          msgpack_zone *zone, struct picture *picture, opd_error *error)
{
    enum {
        IMAGE,
        PIXELS,
        COLOR,
        REGIONS,
        KEYS
    };
    static const char *const keys[] = {"image", "pixels", "color", "regions"};
    const msgpack_object *field[KEYS];

    *picture = (struct picture){0};
    if (unpack_fields(object, keys, KEYS, false, field, error)) {
        return error->status;
    }
    if (field[IMAGE] && (field[PIXELS] || field[COLOR])) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "\"%s\" does not go with \"image\"",
                        keys[field[PIXELS] ? PIXELS : COLOR]);
    }
    if (!field[IMAGE] && unpack_tensor(field[PIXELS], source, max_bytes, &picture->pixels, error)) {
        return error_prefix(error, "pixels: ");
    }
    if (field[IMAGE] ? read_image(field[IMAGE], picture, error)
                     : read_pixels(field[COLOR], picture, error)) {
        return error->status;
    }
    return field[REGIONS] ? read_regions(field[REGIONS], zone, picture, error) : OPD_OK;
}

#include "proto/messages/preprocess.h"

#include <inttypes.h>
#include <string.h>

#include "proto/util/text.h"

/* Bounds the work that a small message can ask for with regions that overlap, or with many files.
 */
enum {
    REGION_COVERAGE = 16
};

#define KEY(field, kind) SETTING_KEY(preprocess, field, kind)

const struct setting_key preprocess_keys[] = {
    {KEY(layout, SETTING_CHOICE), .choices = {NULL, "nchw", "nhwc", "chw", "hwc", "nhw"}},
    {KEY(color, SETTING_CHOICE), .choices = {NULL, "rgb", "bgr", "gray"}},
    {KEY(size, SETTING_PAIR)},
    {KEY(resize, SETTING_PAIR)},
    {KEY(max_side, SETTING_COUNT)},
    {KEY(divisor, SETTING_COUNT)},
    {KEY(fit, SETTING_CHOICE), .choices = {NULL, "stretch", "crop", "crop_round", "letterbox"}},
    {KEY(align, SETTING_CHOICE), .choices = {"center", "center_floor", "top_left"}},
    {KEY(multiple, SETTING_COUNT)},
    {KEY(interpolation, SETTING_CHOICE),
     .choices = {"bilinear", "bicubic", "lanczos", "area", "nearest"}},
    {KEY(antialias, SETTING_FLAG)},
    {KEY(pad, SETTING_TRIPLE)},
    {KEY(background, SETTING_TRIPLE)},
    {KEY(scale, SETTING_NUMBER)},
    {KEY(mean, SETTING_TRIPLE)},
    {KEY(std, SETTING_TRIPLE)},
    {NULL},
};

const struct preprocess preprocess_defaults = {
    .multiple = 1,
    .antialias = true,
    .background = {255, 255, 255},
    .std = {1, 1, 1},
};

void preprocess_pack(const struct preprocess *preprocess, uint32_t chosen, struct pack *pack)
{
    setting_keys_pack(preprocess_keys, chosen, preprocess, pack);
    pack_int(pack, "max_pixels", preprocess->max_pixels);
}

bool preprocess_unpack(struct preprocess *preprocess, const msgpack_object *map)
{
    return setting_keys_unpack(preprocess_keys, preprocess, map) && preprocess->multiple > 0 &&
           unpack_int(unpack_find(map, "max_pixels"), &preprocess->max_pixels);
}

const char *layout_name(enum axes layout)
{
    return layout == AXES_NONE ? "" : preprocess_keys[0].choices[layout];
}

int layout_axis(enum axes layout, char letter)
{
    const char *name = layout_name(layout);
    const char *found = strchr(name, letter);

    return found ? (int)(found - name) : -1;
}

/* Halves go to the even number, as in the Python pipelines that models are trained with. */
static int64_t divide_rounded(int64_t dividend, int64_t divisor)
{
    int64_t quotient = dividend / divisor;

    return quotient + (2 * (dividend % divisor) + quotient % 2 > divisor);
}

static void fit_to_box(const int64_t *box, enum fit fit, const int64_t *size, int64_t *resized)
{
    bool crops = fit == FIT_CROP || fit == FIT_CROP_ROUND;
    bool closed = box[AXIS_X] && box[AXIS_Y];

    if (closed ? fit == FIT_STRETCH : !box[AXIS_X] && !box[AXIS_Y]) {
        memcpy(resized, closed ? box : size, 2 * sizeof *resized);
        return;
    }
    bool wider = size[AXIS_X] * box[AXIS_Y] > size[AXIS_Y] * box[AXIS_X];
    int meets = (closed ? wider != crops : box[AXIS_X] > 0) ? AXIS_X : AXIS_Y;
    int64_t scaled = size[!meets] * box[meets];

    /* torchvision's Resize cuts the longer side's fraction off; other pipelines round it. */
    resized[meets] = box[meets];
    resized[!meets] = fit == FIT_CROP ? scaled / size[meets] : divide_rounded(scaled, size[meets]);
    resized[!meets] += resized[!meets] == 0;
}

struct fitting preprocess_place(const struct preprocess *preprocess, const int64_t *size)
{
    struct fitting fitting;
    int64_t multiple = preprocess->multiple;
    int64_t most = preprocess->max_side;
    int64_t divisor = preprocess->divisor;

    fit_to_box(preprocess->resize, preprocess->fit, size, fitting.resized);
    if (most && (fitting.resized[AXIS_X] > most || fitting.resized[AXIS_Y] > most)) {
        fit_to_box((int64_t[]){most, most}, FIT_LETTERBOX, size, fitting.resized);
    }
    for (int axis = 0; divisor && axis < 2; axis++) {
        int64_t side = fitting.resized[axis];

        fitting.resized[axis] = side > divisor ? side - side % divisor : divisor;
    }
    for (int axis = 0; axis < 2; axis++) {
        int64_t following = (fitting.resized[axis] + multiple - 1) / multiple * multiple;

        fitting.size[axis] = preprocess->size[axis] ? preprocess->size[axis] : following;
        int64_t spare = fitting.size[axis] - fitting.resized[axis];
        if (preprocess->align == ALIGN_CENTER && spare < 0) {
            fitting.start[axis] = -divide_rounded(-spare, 2);
        } else {
            fitting.start[axis] = preprocess->align == ALIGN_TOP_LEFT ? 0 : spare / 2;
        }
    }
    return fitting;
}

struct rectangle fitting_covered(const struct fitting *fitting)
{
    struct rectangle part;

    for (int axis = 0; axis < 2; axis++) {
        int64_t end = fitting->start[axis] + fitting->resized[axis];

        part.start[axis] = fitting->start[axis] > 0 ? fitting->start[axis] : 0;
        part.size[axis] =
            (end < fitting->size[axis] ? end : fitting->size[axis]) - part.start[axis];
    }
    return part;
}

struct transform preprocess_transform(const struct preprocess *preprocess,
                                      const struct picture *picture, int64_t sample)
{
    struct rectangle region = picture_region(picture, sample);
    struct fitting fitting = preprocess_place(preprocess, region.size);
    struct transform transform = {.region = region, .covered = fitting_covered(&fitting)};

    for (int axis = 0; axis < 2; axis++) {
        transform.size[axis] = fitting.size[axis];
        transform.picture_size[axis] = picture_part(picture, (size_t)sample)->size[axis];
        transform.scale[axis] = (double)region.size[axis] / (double)fitting.resized[axis];
        transform.offset[axis] =
            (double)region.start[axis] - (double)fitting.start[axis] * transform.scale[axis];
    }
    return transform;
}

static opd_status check_size(const struct preprocess *preprocess, const int64_t *size,
                             opd_error *error)
{
    if (size[AXIS_X] > PICTURE_MAX_SIDE || size[AXIS_Y] > PICTURE_MAX_SIDE ||
        size[AXIS_X] * size[AXIS_Y] > preprocess->max_pixels) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the picture has %" PRId64 "x%" PRId64 " pixels; the limit is %" PRId64
                        " in all (--max-image-pixels) and %d a side",
                        size[AXIS_X], size[AXIS_Y], preprocess->max_pixels, PICTURE_MAX_SIDE);
    }
    return OPD_OK;
}

/* How many of its samples may differ in size, and the word for them. */
static int64_t count_shapes(const struct picture *picture)
{
    return picture->regions || picture->files ? picture->samples : 1;
}

static const char *name_shapes(const struct picture *picture)
{
    return picture->files ? "files" : "regions";
}

opd_status preprocess_check(const struct preprocess *preprocess, const struct picture *picture,
                            opd_error *error)
{
    int64_t area = 0;

    if (check_size(preprocess, picture->size, error)) {
        return error->status;
    }
    for (int64_t i = 0; i < count_shapes(picture); i++) {
        struct rectangle region = picture_region(picture, i);

        if (check_size(preprocess, region.size, error)) {
            return error_prefix(error, "file %" PRId64 ": ", i);
        }
        area += region.size[AXIS_X] * region.size[AXIS_Y];
    }
    if (area / REGION_COVERAGE > preprocess->max_pixels) {
        return OPD_FAIL(
            error, OPD_TOO_LARGE,
            "the %s have %" PRId64
            " pixels together; the limit is %d times --max-image-pixels, which is %" PRId64,
            name_shapes(picture), area, REGION_COVERAGE, preprocess->max_pixels);
    }
    return OPD_OK;
}

int64_t preprocess_largest(const struct preprocess *preprocess, const struct picture *picture,
                           int64_t *size)
{
    struct fitting first = preprocess_place(
        preprocess, picture->samples > 0 ? picture_region(picture, 0).size : picture->size);
    int64_t different = 0;

    memcpy(size, first.size, sizeof first.size);
    for (int64_t i = count_shapes(picture) - 1; i > 0; i--) {
        struct fitting other = preprocess_place(preprocess, picture_region(picture, i).size);

        for (int axis = 0; axis < 2; axis++) {
            different = other.size[axis] != first.size[axis] ? i : different;
            size[axis] = other.size[axis] > size[axis] ? other.size[axis] : size[axis];
        }
    }
    return different;
}

opd_status preprocess_check_stack(const struct preprocess *preprocess,
                                  const struct picture *picture, opd_error *error)
{
    int64_t size[2];
    int64_t different = preprocess_largest(preprocess, picture, size);

    if (different) {
        struct transform first = preprocess_transform(preprocess, picture, 0);
        struct transform other = preprocess_transform(preprocess, picture, different);

        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "%s 0 and %" PRId64 " make samples of different sizes, %s and %s; "
                        "send them apart, or give the model's settings a size",
                        name_shapes(picture), different, list_text(2, first.size).text,
                        list_text(2, other.size).text);
    }
    if (picture->samples != 1 && layout_axis(preprocess->layout, 'n') < 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the model has no batch axis, so it takes 1 sample and not %" PRId64,
                        picture->samples);
    }
    return OPD_OK;
}

int preprocess_shape(const struct preprocess *preprocess, int64_t samples, const int64_t *size,
                     int64_t *shape)
{
    const char *letters = layout_name(preprocess->layout);
    int rank = 0;

    for (; letters[rank]; rank++) {
        shape[rank] = letters[rank] == 'n'   ? samples
                      : letters[rank] == 'c' ? color_channels(preprocess->color)
                                             : size[letters[rank] == 'w' ? AXIS_X : AXIS_Y];
    }
    return rank;
}

static bool holds_colors(const int64_t *shape, int axis)
{
    return shape[axis] == 1 || shape[axis] == 3;
}

enum axes layout_guess(int rank, const int64_t *shape)
{
    if (rank == 4 && holds_colors(shape, 1) != holds_colors(shape, 3)) {
        return holds_colors(shape, 1) ? AXES_NCHW : AXES_NHWC;
    }
    if (rank == 4) {
        return shape[1] < 0 ? AXES_NCHW : AXES_NONE;
    }
    if (rank == 3 && (shape[0] == 3) != holds_colors(shape, 2)) {
        return shape[0] == 3 ? AXES_CHW : AXES_HWC;
    }
    return rank == 3 && (shape[0] == 1 || shape[0] < 0) ? AXES_NHW : AXES_NONE;
}

int64_t layout_size(enum axes layout, char letter, const int64_t *shape)
{
    int axis = layout_axis(layout, letter);

    return axis < 0 ? 1 : shape[axis];
}

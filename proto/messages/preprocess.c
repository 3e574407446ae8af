#include "proto/messages/preprocess.h"

#include <inttypes.h>
#include <string.h>

#include "proto/util/text.h"

/* Bounds the work that a small message can ask for with regions that overlap, or with many files.
 */
enum {
    REGION_COVERAGE = 16
};

#define KEY(field, kind)                                                                           \
    .name = #field, .type = (kind), .offset = offsetof(struct preprocess, field)

const struct preprocess_key preprocess_keys[PREPROCESS_KEYS] = {
    {KEY(layout, PREPROCESS_CHOICE), .choices = {NULL, "nchw", "nhwc", "chw", "hwc", "nhw"}},
    {KEY(color, PREPROCESS_CHOICE), .choices = {NULL, "rgb", "bgr", "gray"}},
    {KEY(size, PREPROCESS_PAIR)},
    {KEY(resize, PREPROCESS_PAIR)},
    {KEY(fit, PREPROCESS_CHOICE), .choices = {NULL, "stretch", "crop", "crop_round", "letterbox"}},
    {KEY(align, PREPROCESS_CHOICE), .choices = {"center", "center_floor", "top_left"}},
    {KEY(multiple, PREPROCESS_COUNT)},
    {KEY(interpolation, PREPROCESS_CHOICE),
     .choices = {"bilinear", "bicubic", "lanczos", "area", "nearest"}},
    {KEY(antialias, PREPROCESS_FLAG)},
    {KEY(pad, PREPROCESS_TRIPLE)},
    {KEY(background, PREPROCESS_TRIPLE)},
    {KEY(scale, PREPROCESS_NUMBER)},
    {KEY(mean, PREPROCESS_TRIPLE)},
    {KEY(std, PREPROCESS_TRIPLE)},
};

const struct preprocess preprocess_defaults = {
    .multiple = 1,
    .antialias = true,
    .background = {255, 255, 255},
    .std = {1, 1, 1},
};

static void pack_key(const struct preprocess_key *key, const void *field, struct pack *pack)
{
    switch (key->type) {
    case PREPROCESS_CHOICE:
        pack_string(pack, key->name, key->choices[*(const unsigned *)field]);
        break;
    case PREPROCESS_FLAG:
        pack_bool(pack, key->name, *(const bool *)field);
        break;
    case PREPROCESS_COUNT:
        pack_int(pack, key->name, *(const int64_t *)field);
        break;
    case PREPROCESS_PAIR:
        pack_ints(pack, key->name, 2, field);
        break;
    case PREPROCESS_NUMBER:
        pack_double(pack, key->name, *(const double *)field);
        break;
    case PREPROCESS_TRIPLE:
        pack_array(pack, key->name);
        for (int i = 0; i < 3; i++) {
            pack_double(pack, NULL, ((const double *)field)[i]);
        }
        pack_end(pack);
        break;
    }
}

void preprocess_pack(const struct preprocess *preprocess, struct pack *pack)
{
    for (size_t i = 0; i < PREPROCESS_KEYS; i++) {
        pack_key(&preprocess_keys[i], (const char *)preprocess + preprocess_keys[i].offset, pack);
    }
    pack_int(pack, "max_pixels", preprocess->max_pixels);
}

static const msgpack_object *item_at(const msgpack_object *array, uint32_t index)
{
    bool there = array && array->type == MSGPACK_OBJECT_ARRAY && index < array->via.array.size;

    return there ? &array->via.array.ptr[index] : NULL;
}

static bool unpack_side(const msgpack_object *object, int64_t least, int64_t *side)
{
    return unpack_int(object, side) && *side >= least && *side <= PICTURE_MAX_SIDE;
}

static bool unpack_key(const struct preprocess_key *key, const msgpack_object *object, void *field)
{
    switch (key->type) {
    case PREPROCESS_CHOICE:
        for (unsigned i = 0; i < sizeof key->choices / sizeof *key->choices; i++) {
            if (key->choices[i] && unpack_equals(object, key->choices[i])) {
                *(unsigned *)field = i;
                return true;
            }
        }
        return !object;
    case PREPROCESS_FLAG:
        return unpack_bool(object, field);
    case PREPROCESS_COUNT:
        return unpack_side(object, 1, field);
    case PREPROCESS_PAIR:
        return unpack_side(item_at(object, 0), 0, field) &&
               unpack_side(item_at(object, 1), 0, (int64_t *)field + 1);
    case PREPROCESS_NUMBER:
        return unpack_double(object, field);
    case PREPROCESS_TRIPLE:
        return unpack_double(item_at(object, 0), field) &&
               unpack_double(item_at(object, 1), (double *)field + 1) &&
               unpack_double(item_at(object, 2), (double *)field + 2);
    }
    return false;
}

bool preprocess_unpack(struct preprocess *preprocess, const msgpack_object *map)
{
    *preprocess = preprocess_defaults;
    for (const struct preprocess_key *key = preprocess_keys;
         key < preprocess_keys + PREPROCESS_KEYS; key++) {
        if (!unpack_key(key, unpack_find(map, key->name), (char *)preprocess + key->offset)) {
            return false;
        }
    }
    return unpack_int(unpack_find(map, "max_pixels"), &preprocess->max_pixels);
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

static void fit_to_box(const struct preprocess *preprocess, const int64_t *size, int64_t *resized)
{
    const int64_t *box = preprocess->resize;
    bool crops = preprocess->fit == FIT_CROP || preprocess->fit == FIT_CROP_ROUND;
    bool closed = box[AXIS_X] && box[AXIS_Y];

    if (closed ? preprocess->fit == FIT_STRETCH : !box[AXIS_X] && !box[AXIS_Y]) {
        memcpy(resized, closed ? box : size, 2 * sizeof *resized);
        return;
    }
    bool wider = size[AXIS_X] * box[AXIS_Y] > size[AXIS_Y] * box[AXIS_X];
    int meets = (closed ? wider != crops : box[AXIS_X] > 0) ? AXIS_X : AXIS_Y;
    int64_t scaled = size[!meets] * box[meets];

    /* torchvision's Resize cuts the longer side's fraction off; other pipelines round it. */
    resized[meets] = box[meets];
    resized[!meets] =
        preprocess->fit == FIT_CROP ? scaled / size[meets] : divide_rounded(scaled, size[meets]);
    resized[!meets] += resized[!meets] == 0;
}

struct fitting preprocess_place(const struct preprocess *preprocess, const int64_t *size)
{
    struct fitting fitting;
    int64_t multiple = preprocess->multiple;

    fit_to_box(preprocess, size, fitting.resized);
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

static opd_status check_limits(const struct preprocess *preprocess, const struct picture *picture,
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

opd_status preprocess_shape(const struct preprocess *preprocess, const struct picture *picture,
                            int *rank, int64_t *shape, opd_error *error)
{
    const char *letters = layout_name(preprocess->layout);

    if (check_limits(preprocess, picture, error)) {
        return error->status;
    }
    struct fitting first = preprocess_place(
        preprocess, picture->samples > 0 ? picture_region(picture, 0).size : picture->size);
    for (int64_t i = 1; i < count_shapes(picture); i++) {
        struct fitting other = preprocess_place(preprocess, picture_region(picture, i).size);

        if (memcmp(first.size, other.size, sizeof first.size) != 0) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "%s 0 and %" PRId64 " make samples of different sizes, %s and %s; "
                            "send them apart, or give the model's settings a size",
                            name_shapes(picture), i, list_text(2, first.size).text,
                            list_text(2, other.size).text);
        }
    }
    if (picture->samples != 1 && !strchr(letters, 'n')) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the model has no batch axis, so it takes 1 sample and not %" PRId64,
                        picture->samples);
    }
    for (*rank = 0; letters[*rank]; ++*rank) {
        char letter = letters[*rank];

        shape[*rank] = letter == 'n'   ? picture->samples
                       : letter == 'c' ? color_channels(preprocess->color)
                                       : first.size[letter == 'w' ? AXIS_X : AXIS_Y];
    }
    return OPD_OK;
}

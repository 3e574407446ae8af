/* An `image` or `pixels` input, which stands for the tensor that preprocessing makes of it. */
#ifndef PROTO_MESSAGES_PICTURE_H
#define PROTO_MESSAGES_PICTURE_H

#include "proto/messages/frame.h"
#include "proto/messages/image_header.h"
#include "proto/msgpack/unpack.h"

enum {
    PICTURE_MAX_SIDE = 65535,
    PICTURE_MAX_REGIONS = 1024,
    PICTURE_MAX_FILES = 1024,
};

/* Pairs of coordinates and of sizes are indexed by these. */
enum {
    AXIS_X,
    AXIS_Y
};

enum color {
    COLOR_NONE,
    COLOR_RGB,
    COLOR_BGR,
    COLOR_GRAY
};

struct rectangle {
    int64_t start[2];
    int64_t size[2];
};

struct picture {
    const uint8_t *file; /* of an `image` that is one file; else NULL */
    size_t file_size;
    struct image_header header;
    struct frame_layout frame;   /* if the file is an IMAGE_FRAME */
    const struct picture *files; /* of an `image` that is more or fewer: one for each sample */

    opd_tensor pixels; /* uint8 [N,C,H,W], as for struct request_input */
    enum color color;
    bool fits_channels_last; /* the pixels were refused, but would fit if described so */

    int64_t size[2];                 /* as a viewer shows it */
    int64_t samples;                 /* may be 0 */
    const struct rectangle *regions; /* one for each sample, inside the picture; or NULL */
    opd_format preserved;            /* what it counts as when outputs preserve the format */
};

static inline int64_t color_channels(enum color color)
{
    return color == COLOR_GRAY ? 1 : 3;
}

/* Its parts are decoded apart: each of its files, or else itself. */
static inline size_t picture_part_count(const struct picture *picture)
{
    return picture->files ? (size_t)picture->samples : picture->samples > 0;
}

static inline const struct picture *picture_part(const struct picture *picture, size_t index)
{
    return picture->files ? &picture->files[index] : picture;
}

static inline struct rectangle picture_region(const struct picture *picture, int64_t sample)
{
    const int64_t *size = picture_part(picture, (size_t)sample)->size;
    struct rectangle whole = {{0, 0}, {size[AXIS_X], size[AXIS_Y]}};

    return picture->regions ? picture->regions[sample] : whole;
}

/* Whether an input's value is meant as a picture, and not as a tensor. */
bool is_picture(const msgpack_object *object);

/* The picture points into the message and into `zone`. `inflated` is as for
 * orientation_find(), and the rest as for unpack_tensor(). */
opd_status unpack_picture(const msgpack_object *object, enum tensor_source source, size_t max_bytes,
                          msgpack_zone *zone, size_t *inflated, struct picture *picture,
                          opd_error *error);

#endif

/* An `image` or `pixels` input, which stands for the tensor that preprocessing makes of it. */
#ifndef PROTO_PICTURE_H
#define PROTO_PICTURE_H

#include "proto/image_header.h"
#include "proto/unpack.h"

enum {
    PICTURE_MAX_SIDE = 65535,
    PICTURE_MAX_REGIONS = 1024,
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
    const uint8_t *file; /* of an `image`; NULL for `pixels` */
    size_t file_size;
    struct image_header header;

    opd_tensor pixels; /* uint8 [N,C,H,W], as for struct request_input */
    enum color color;

    int64_t size[2]; /* as a viewer shows it */
    int64_t samples;
    const struct rectangle *regions; /* one for each sample, inside the picture; or NULL */
    opd_format preserved;            /* what it counts as when outputs preserve the format */
};

static inline int64_t color_channels(enum color color)
{
    return color == COLOR_GRAY ? 1 : 3;
}

static inline struct rectangle picture_region(const struct picture *picture, int64_t sample)
{
    struct rectangle whole = {{0, 0}, {picture->size[AXIS_X], picture->size[AXIS_Y]}};

    return picture->regions ? picture->regions[sample] : whole;
}

/* Whether an input's value is meant as a picture, and not as a tensor. */
bool is_picture(const msgpack_object *object);

/* The picture points into the message and into `zone`. The rest is as for unpack_tensor(). */
opd_status unpack_picture(const msgpack_object *object, enum tensor_source source, size_t max_bytes,
                          msgpack_zone *zone, struct picture *picture, opd_error *error);

#endif

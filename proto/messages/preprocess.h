/* How a model's input is made from a picture. docs/reference/settings.md explains each key. */
#ifndef PROTO_MESSAGES_PREPROCESS_H
#define PROTO_MESSAGES_PREPROCESS_H

#include "proto/messages/picture.h"
#include "proto/msgpack/pack.h"

/* A _NONE is left for the worker to settle from the model's input, as is a scale of 0. */
enum axes {
    AXES_NONE,
    AXES_NCHW,
    AXES_NHWC,
    AXES_CHW,
    AXES_HWC,
    AXES_NHW
};

enum fit {
    FIT_NONE,
    FIT_STRETCH,
    FIT_CROP,
    FIT_CROP_ROUND,
    FIT_LETTERBOX
};

enum align {
    ALIGN_CENTER,
    ALIGN_CENTER_FLOOR,
    ALIGN_TOP_LEFT
};

enum interpolation {
    INTERPOLATION_BILINEAR,
    INTERPOLATION_BICUBIC,
    INTERPOLATION_LANCZOS,
    INTERPOLATION_AREA,
    INTERPOLATION_NEAREST
};

/* Triples are in the model's colour order; a grey model uses the first value. */
struct preprocess {
    enum axes layout;
    enum color color;
    int64_t size[2];   /* of a sample; 0 follows the resized picture */
    int64_t resize[2]; /* the box that the picture is fitted to; 0 leaves that side open */
    enum fit fit;
    enum align align;
    int64_t multiple; /* of a size that follows the picture */
    enum interpolation interpolation;
    bool antialias;
    double pad[3];
    double background[3];
    double scale;
    double mean[3];
    double std[3];
    int64_t max_pixels;
};

enum preprocess_type {
    PREPROCESS_CHOICE, /* an enum */
    PREPROCESS_FLAG,
    PREPROCESS_COUNT,
    PREPROCESS_PAIR,
    PREPROCESS_NUMBER,
    PREPROCESS_TRIPLE,
};

/* One table serves the settings file, the load message and `describe`. */
struct preprocess_key {
    const char *name;
    enum preprocess_type type;
    size_t offset;
    const char *choices[8]; /* by value; NULL where there is none */
};

enum {
    PREPROCESS_KEYS = 14 /* max_pixels is no key: it comes from the daemon's flag */
};

extern const struct preprocess_key preprocess_keys[PREPROCESS_KEYS];
extern const struct preprocess preprocess_defaults;

/* Adds the keys to the open map, and reads them back. */
void preprocess_pack(const struct preprocess *preprocess, struct pack *pack);
bool preprocess_unpack(struct preprocess *preprocess, const msgpack_object *map);

/* Which axis of the model's input is N, C, H or W, by its lower-case letter; -1 if none is. */
int layout_axis(enum axes layout, char letter);
const char *layout_name(enum axes layout);

/* Where a picture, or a region of one, lands in its sample. */
struct fitting {
    int64_t size[2];    /* of the sample */
    int64_t resized[2]; /* of the picture, before any of it is cropped */
    int64_t start[2];   /* of the resized picture in the sample; negative where it is cropped */
};

/* The rest needs settled preprocessing, and sides of at most PICTURE_MAX_SIDE. */
struct fitting preprocess_place(const struct preprocess *preprocess, const int64_t *size);

/* Checks the picture against the limits, and gives the rank and shape of the tensor that it makes.
 */
opd_status preprocess_shape(const struct preprocess *preprocess, const struct picture *picture,
                            int *rank, int64_t *shape, opd_error *error);

#endif

/* How a model's input is made from a picture. docs/reference/settings.md explains each key. */
#ifndef PROTO_MESSAGES_PREPROCESS_H
#define PROTO_MESSAGES_PREPROCESS_H

#include "proto/messages/picture.h"
#include "proto/messages/setting_keys.h"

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
    int64_t max_side;  /* of the resized picture; 0 for no limit */
    int64_t divisor;   /* of the resized picture's sides; 0 for none */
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

/* max_pixels is no key: it comes from the daemon's flag. */
extern const struct setting_key preprocess_keys[];
extern const struct preprocess preprocess_defaults;

/* As setting_keys_pack() and setting_keys_unpack(), with max_pixels. */
void preprocess_pack(const struct preprocess *preprocess, uint32_t chosen, struct pack *pack);
bool preprocess_unpack(struct preprocess *preprocess, const msgpack_object *map);

/* Which axis of the model's input is N, C, H or W, by its lower-case letter; -1 if none is. */
int layout_axis(enum axes layout, char letter);
const char *layout_name(enum axes layout);

/* The size of that axis in a shape, or 1 if the layout has none. */
int64_t layout_size(enum axes layout, char letter, const int64_t *shape);

/* What a shape suggests, or AXES_NONE. Negative sizes are free. */
enum axes layout_guess(int rank, const int64_t *shape);

/* Where a picture, or a region of one, lands in its sample. */
struct fitting {
    int64_t size[2];    /* of the sample */
    int64_t resized[2]; /* of the picture, before any of it is cropped */
    int64_t start[2];   /* of the resized picture in the sample; negative where it is cropped */
};

/* The rest needs settled preprocessing, and sides of at most PICTURE_MAX_SIDE. */
struct fitting preprocess_place(const struct preprocess *preprocess, const int64_t *size);

/* The part of the sample that is not padding. */
struct rectangle fitting_covered(const struct fitting *fitting);

/* The way back from a sample, whose point p lies at p * scale + offset in the picture. */
struct transform {
    double scale[2];
    double offset[2];
    int64_t size[2];          /* of the sample */
    struct rectangle covered; /* in the sample */
    int64_t picture_size[2];
    struct rectangle region; /* in the picture */
};

struct transform preprocess_transform(const struct preprocess *preprocess,
                                      const struct picture *picture, int64_t sample);

/* Checks the picture against the limits. The functions below need one that has passed. */
opd_status preprocess_check(const struct preprocess *preprocess, const struct picture *picture,
                            opd_error *error);

/* Gives the greatest width and height of its samples. Returns the first sample that differs in size
 * from sample 0, or else 0. */
int64_t preprocess_largest(const struct preprocess *preprocess, const struct picture *picture,
                           int64_t *size);

/* Fails unless its samples make one tensor. */
opd_status preprocess_check_stack(const struct preprocess *preprocess,
                                  const struct picture *picture, opd_error *error);

/* Gives the shape of a tensor with samples of this size, and returns its rank. */
int preprocess_shape(const struct preprocess *preprocess, int64_t samples, const int64_t *size,
                     int64_t *shape);

#endif

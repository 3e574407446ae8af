/* The geometry and the filter weights of Resize and Upsample, of any opset. Axes are independent:
 * the weight of an input element is the product of its weights on each axis. */
#ifndef COMMON_RESIZE_H
#define COMMON_RESIZE_H

#include <opd/plugin.h>

enum resize_mode {
    RESIZE_NEAREST,
    RESIZE_LINEAR,
    RESIZE_CUBIC,
};

enum resize_transform {
    RESIZE_HALF_PIXEL,
    RESIZE_HALF_PIXEL_SYMMETRIC,
    RESIZE_PYTORCH_HALF_PIXEL,
    RESIZE_ALIGN_CORNERS,
    RESIZE_ASYMMETRIC,
    RESIZE_TF_HALF_PIXEL,
    RESIZE_CROP, /* the only one that reads input 1, roi, and that can miss the input */
};

enum resize_rounding {
    RESIZE_ROUND_PREFER_FLOOR,
    RESIZE_ROUND_PREFER_CEIL,
    RESIZE_FLOOR,
    RESIZE_CEIL,
    RESIZE_BY_DIRECTION, /* before opset 11: floor when enlarging, ceil when shrinking */
};

struct resize_axis {
    bool listed; /* scales or sizes has an entry for it */
    int64_t input;
    int64_t output;
    double numerator; /* the scale, as a fraction so that ties between two pixels are exact */
    double denominator;
    double start; /* 0 and 1; for RESIZE_CROP the kernel fills them from roi */
    double end;
};

struct resize_geometry {
    enum resize_mode mode;
    enum resize_transform transform;
    enum resize_rounding rounding;
    bool by_sizes;
    bool keeps_aspect;
    bool antialias;
    bool exclude_outside;
    double cubic_coefficient;
    int rank;
    struct resize_axis axes[OPD_MAX_RANK];
    int listed[OPD_MAX_RANK]; /* the axis of each entry of scales or sizes */
    int listed_count;
};

/* Checks the node and reads no output, so it serves infer; after that it cannot fail. */
opd_status resize_read(struct resize_geometry *resize, const opd_node *node, opd_error *error);

/* Whether each output position on this axis is just the same input position. */
bool resize_keeps(const struct resize_geometry *resize, int axis);

/* The most weights that resize_sample() gives on this axis; 1 for RESIZE_NEAREST. */
int64_t resize_taps(const struct resize_geometry *resize, int axis);

/* The weights of the input positions from *first on, all in range, for one output position.
 * Returns their number, or 0 where the output takes extrapolation_value. */
int64_t resize_sample(const struct resize_geometry *resize, int axis, int64_t position,
                      int64_t *first, double *weights);

/* Keys' cubic convolution filter. */
double cubic_weight(double distance, double coefficient);

#endif

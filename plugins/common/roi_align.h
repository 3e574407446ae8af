/* Where RoiAlign takes its samples. Axes are those of the image: 2 goes down and 3 across. */
#ifndef COMMON_ROI_ALIGN_H
#define COMMON_ROI_ALIGN_H

#include "plugins/common/element.h"

struct roi_align {
    bool maximum;
    bool half_pixel;
    int64_t sampling_ratio;
    double scale;
};

/* Sample i of a bin lies at start + (i + 0.5) * step on one axis. Only those from `first` to
 * before `end` can touch the image. */
struct roi_samples {
    double start;
    double step;
    int64_t count;
    int64_t first;
    int64_t end;
};

/* The two pixels around a sample on one axis. */
struct roi_neighbours {
    int64_t offsets[2];
    double weights[2];
};

/* Checks the attributes, so it serves infer; after that it cannot fail. */
opd_status roi_align_read(struct roi_align *align, const opd_node *node, opd_error *error);

/* For a typical box, where the boxes decide. */
double roi_align_flops(const opd_node *node);

/* For run. The functions below rely on it. */
opd_status roi_align_check_boxes(const struct roi_align *align, const opd_call *call,
                                 opd_error *error);

static inline int64_t roi_image(const opd_call *call, int64_t box)
{
    return tensor_get_int(call->inputs[2], box * call->inputs[2]->strides[0]);
}

struct roi_samples roi_bin_samples(const struct roi_align *align, const opd_call *call, int64_t box,
                                   int axis, int64_t place);

/* False if the sample lies outside the image. */
static inline bool roi_find_neighbours(struct roi_neighbours *neighbours,
                                       const struct roi_samples *samples, int64_t i,
                                       const opd_tensor *image, int axis)
{
    double x = samples->start + ((double)i + 0.5) * samples->step;
    int64_t size = image->shape[axis];

    if (x < -1 || x > (double)size || size == 0) {
        return false;
    }
    x = x < 0 ? 0 : x > (double)(size - 1) ? (double)(size - 1) : x;

    int64_t low = (int64_t)x;
    int64_t high = low + 1 < size ? low + 1 : low;

    *neighbours = (struct roi_neighbours){{low * image->strides[axis], high * image->strides[axis]},
                                          {1 - (x - (double)low), x - (double)low}};
    return true;
}

#endif

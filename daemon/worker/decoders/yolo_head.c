#include "daemon/worker/decoders/yolo_head.h"

#include <math.h>

const struct preprocess yolo_letterbox = {
    .resize = {640, 640},
    .fit = FIT_LETTERBOX,
    .multiple = 32,
    .pad = {114, 114, 114},
    .background = {255, 255, 255},
    .std = {1, 1, 1},
};

int64_t yolo_cells(const struct decoding *decoding)
{
    const int64_t *size = decoding->size;
    int64_t cells = 0;

    if (size[AXIS_X] == PORT_FREE || size[AXIS_Y] == PORT_FREE) {
        return PORT_FREE;
    }
    for (int64_t stride = 8; stride <= 32; stride *= 2) {
        cells += ((size[AXIS_X] + stride - 1) / stride) * ((size[AXIS_Y] + stride - 1) / stride);
    }
    return cells;
}

static const struct output_view *find_prototypes(const struct decoding *decoding)
{
    const struct output_view *second = decoding_output(decoding, 1);
    bool found = decoding->output_count == 2 &&
                 VIEW_HAS_SHAPE(second, decoding->rows, PORT_FREE, PORT_FREE, PORT_FREE) &&
                 size_reaches(second->shape[1], 1) && size_reaches(second->shape[2], 1) &&
                 size_reaches(second->shape[3], 1);

    return found ? second : NULL;
}

static int64_t count_extras(const struct decoding *decoding)
{
    const struct output_view *prototypes = find_prototypes(decoding);
    const struct task *task = decoding->task;

    if (task->oriented) {
        return 1;
    }
    return task->keypoints[0] ? task->keypoints[0] * task->keypoints[1]
           : prototypes       ? prototypes->shape[1]
                              : 0;
}

bool yolo_width_fits(const struct decoding *decoding, int64_t width, int64_t leading,
                     bool per_class)
{
    int64_t extras = count_extras(decoding);

    if (width == PORT_FREE || extras == PORT_FREE) {
        return true;
    }
    int64_t classes = width - leading - extras;
    return !per_class                ? classes == 0
           : decoding->task->classes ? classes == decoding->task->classes
                                     : classes > 0;
}

int64_t yolo_begin(struct decoding *decoding, int64_t stride)
{
    const struct task *task = decoding->task;

    if (task->oriented) {
        decoding->oriented = true;
    } else if (task->keypoints[0]) {
        decoding->keypoint_shape[0] = task->keypoints[0];
        decoding->keypoint_shape[1] = task->keypoints[1];
        decoding->keypoint_strides[0] = task->keypoints[1] * stride;
        decoding->keypoint_strides[1] = stride;
    } else {
        decoding->masks = find_prototypes(decoding);
        decoding->weight_stride = stride;
    }
    return count_extras(decoding);
}

void yolo_attach(const struct decoding *decoding, struct detection *detection, const float *extras)
{
    if (detection) {
        detection->angle = decoding->oriented && isfinite(*extras) ? *extras : 0;
        detection->mask = extras;
        detection->keypoints = extras;
    }
}

bool yolo_flat_rows_fit(const struct decoding *decoding)
{
    return VIEW_HAS_SHAPE(decoding->outputs, PORT_FREE, 7);
}

void yolo_read_flat_rows(struct decoding *decoding, int score_column, int class_column)
{
    const struct output_view *rows = decoding->outputs;

    for (int64_t i = 0; i < rows->shape[0]; i++) {
        if (*view_at(rows, i, 0) == (float)decoding->row) {
            (void)decoding_add(decoding, box_from_corners(view_at(rows, i, 1), rows->strides[1]),
                               *view_at(rows, i, score_column), *view_at(rows, i, class_column));
        }
    }
}

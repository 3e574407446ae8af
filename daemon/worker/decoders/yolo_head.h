/* What the YOLO families share: their letterbox, and the values for a mask, keypoints or an angle
 * that may follow those of a box. */
#ifndef WORKER_DECODERS_YOLO_HEAD_H
#define WORKER_DECODERS_YOLO_HEAD_H

#include "daemon/worker/decoders/decoders.h"

extern const struct preprocess yolo_letterbox;

extern const struct box_layout yolov5_anchors;
extern const struct box_layout yolov7_grids;
extern const struct box_layout yolov7_rows;
extern const struct box_layout yolov8_anchors;
extern const struct box_layout yolov10_rows;

/* The cells of the grids with strides 8, 16 and 32; PORT_FREE if the input's size is. */
int64_t yolo_cells(const struct decoding *decoding);

/* Whether `width` values can be `leading` ones, one for each class if `per_class`, and the rest. */
bool yolo_width_fits(const struct decoding *decoding, int64_t width, int64_t leading,
                     bool per_class);

/* Prepares for rows whose values lie `stride` apart. Returns how many follow those of the box. */
int64_t yolo_begin(struct decoding *decoding, int64_t stride);

/* Gives a detection, which may be NULL, the values that start at `extras`. */
void yolo_attach(const struct decoding *decoding, struct detection *detection, const float *extras);

/* Adds the rows of an [M,7] output that belong to the sample. Each has the sample, the corners,
 * and then the score and the class in these columns. */
bool yolo_flat_rows_fit(const struct decoding *decoding);
void yolo_read_flat_rows(struct decoding *decoding, int score_column, int class_column);

#endif

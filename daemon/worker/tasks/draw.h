/* Draws detections on a copy of their picture. */
#ifndef WORKER_TASKS_DRAW_H
#define WORKER_TASKS_DRAW_H

#include "daemon/worker/tasks/instance_mask.h"
#include "daemon/worker/tasks/result_picture.h"

/* A detection in the picture's own pixels, as a reply has it. */
struct placed_detection {
    int32_t index;
    const char *label; /* or NULL */
    float score;
    double box[4];
    bool is_oriented;
    double oriented_box[5];
    double (*keypoints)[3];
    size_t keypoint_count;
};

/* `picture` is RESULT_RGB, and shows the transform's region. */
void draw_mask(struct result_picture *picture, const struct transform *transform, int32_t index,
               const struct mask_runs *runs);

/* They come best first, and the best is drawn on top. */
opd_status draw_detections(struct result_picture *picture, const struct transform *transform,
                           const struct placed_detection *detections, size_t count,
                           opd_error *error);

#endif

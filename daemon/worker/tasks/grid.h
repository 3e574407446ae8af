/* An output that is a map over the model's input, at any resolution, as seen from the picture. */
#ifndef WORKER_TASKS_GRID_H
#define WORKER_TASKS_GRID_H

#include "daemon/worker/tasks/task_sample.h"

struct grid {
    const float *data;
    int64_t size[2];
    int64_t stride[2];
    int64_t channels;
    int64_t channel_stride;
};

/* Where the centre of a picture's pixel lies between two cells, along one axis. */
struct grid_tap {
    int64_t low;
    int64_t high;
    float weight; /* of `high` */
    bool unseen;  /* the pixel was cropped off the model's input */
};

/* The sample's part of the task's output, whose axes are as those of the picture's input. It may
 * lack the batch axis or the channels. */
opd_status grid_of_sample(const struct task_sample *sample, struct grid *grid, opd_error *error);

/* For each pixel of `part` of the picture, along each axis. False when memory is short. */
bool grid_find_taps(const struct grid *grid, const struct transform *transform,
                    struct rectangle part, struct pool *pool, struct grid_tap *taps[2]);

static inline const float *grid_cell(const struct grid *grid, int64_t x, int64_t y)
{
    return grid->data + x * grid->stride[AXIS_X] + y * grid->stride[AXIS_Y];
}

static inline float blend(float low, float high, float weight)
{
    return low + (high - low) * weight;
}

/* Bilinear interpolation of one channel. */
static inline float grid_read(const struct grid *grid, const struct grid_tap *x,
                              const struct grid_tap *y, int64_t channel)
{
    int64_t at = channel * grid->channel_stride;

    return blend(
        blend(grid_cell(grid, x->low, y->low)[at], grid_cell(grid, x->high, y->low)[at], x->weight),
        blend(grid_cell(grid, x->low, y->high)[at], grid_cell(grid, x->high, y->high)[at],
              x->weight),
        y->weight);
}

#endif

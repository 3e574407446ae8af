/* A result that has pixels. It goes into the reply as a tensor, or as a PNG file. */
#ifndef WORKER_TASKS_RESULT_PICTURE_H
#define WORKER_TASKS_RESULT_PICTURE_H

#include "daemon/worker/tasks/task_sample.h"

enum result_pixels {
    RESULT_GRAY,
    RESULT_RGB,
    RESULT_RGBA,
    RESULT_CLASSES,      /* uint8_t; a file has them as indices into a palette */
    RESULT_MANY_CLASSES, /* uint16_t */
};

/* Row by row and pixel by pixel. */
struct result_picture {
    enum result_pixels pixels;
    int64_t size[2];
    uint8_t *data;
};

/* Gives it memory. Unless that fails, call result_picture_finish(), or free `data` with
 * memory_free(). */
opd_status result_picture_begin(struct result_picture *picture, const struct task_sample *sample,
                                opd_error *error);

/* The same for a copy of the sample's own picture, as RESULT_RGB or RESULT_RGBA. The fourth channel
 * is left for the caller. */
opd_status result_picture_copy_source(struct result_picture *picture, enum result_pixels pixels,
                                      const struct task_sample *sample, opd_error *error);

/* Adds it to the results, and frees its memory. */
opd_status result_picture_finish(struct result_picture *picture, const struct task_sample *sample,
                                 struct pack *results, opd_error *error);

#endif

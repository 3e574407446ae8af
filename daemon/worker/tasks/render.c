/* An output as a picture: its own pixels, as in super-resolution, or the transparency of the
 * request's picture, as in background removal. */
#include <inttypes.h>
#include <math.h>

#include "daemon/base/memory.h"
#include "daemon/worker/tasks/grid.h"
#include "daemon/worker/tasks/result_picture.h"

/* pixel = value * gain + bias */
struct levels_back {
    float gain[3];
    float bias[3];
};

static struct levels_back invert_normalization(const struct task *task, bool is_integer)
{
    double scale = task->scale > 0 ? task->scale : is_integer ? 1 : 1.0 / 255;
    struct levels_back levels;

    for (int channel = 0; channel < 3; channel++) {
        levels.gain[channel] = (float)(task->std[channel] / scale);
        levels.bias[channel] = (float)(task->mean[channel] / scale);
    }
    return levels;
}

/* NaN is black. */
static uint8_t to_pixel(const struct levels_back *levels, int64_t channel, float value)
{
    float pixel = value * levels->gain[channel] + levels->bias[channel];

    return pixel >= 255 ? 255 : pixel > 0 ? (uint8_t)lrintf(pixel) : 0;
}

/* The output's cells, without those over the input's padding. */
static opd_status draw_output(const struct task_sample *sample, const struct grid *grid,
                              const struct levels_back *levels, bool reversed,
                              struct result_picture *picture, opd_error *error)
{
    const struct transform *transform = &sample->transform;
    int64_t start[2];

    picture->pixels = grid->channels == 1 ? RESULT_GRAY : RESULT_RGB;
    for (int axis = 0; axis < 2; axis++) {
        int64_t first = transform->covered.start[axis] * grid->size[axis];
        int64_t end = first + transform->covered.size[axis] * grid->size[axis];

        start[axis] = first / transform->size[axis];
        picture->size[axis] =
            (end + transform->size[axis] - 1) / transform->size[axis] - start[axis];
    }
    if (result_picture_begin(picture, sample, error)) {
        return error->status;
    }
    uint8_t *to = picture->data;
    for (int64_t y = 0; y < picture->size[AXIS_Y]; y++) {
        for (int64_t x = 0; x < picture->size[AXIS_X]; x++) {
            const float *cell = grid_cell(grid, start[AXIS_X] + x, start[AXIS_Y] + y);

            for (int64_t i = 0; i < grid->channels; i++) {
                int64_t channel = reversed ? grid->channels - 1 - i : i;

                *to++ = to_pixel(levels, channel, cell[channel * grid->channel_stride]);
            }
        }
    }
    return OPD_OK;
}

static opd_status draw_cutout(const struct task_sample *sample, const struct grid *matte,
                              const struct levels_back *levels, struct result_picture *picture,
                              opd_error *error)
{
    struct rectangle region = sample->transform.region;
    struct grid_tap *taps[2];

    if (!grid_find_taps(matte, &sample->transform, region, sample->scratch, taps)) {
        return FAIL_NO_MEMORY(error);
    }
    if (result_picture_copy_source(picture, RESULT_RGBA, sample, error)) {
        return error->status;
    }
    uint8_t *pixel = picture->data;
    for (const struct grid_tap *y = taps[AXIS_Y]; y < taps[AXIS_Y] + region.size[AXIS_Y]; y++) {
        for (const struct grid_tap *x = taps[AXIS_X]; x < taps[AXIS_X] + region.size[AXIS_X]; x++) {
            pixel[3] = x->unseen || y->unseen ? 0 : to_pixel(levels, 0, grid_read(matte, x, y, 0));
            pixel += 4;
        }
    }
    return OPD_OK;
}

opd_status render_sample(const struct task_sample *sample, struct pack *results, opd_error *error)
{
    const struct task_options *options = sample->options;
    const struct output_view *output = &sample->outputs[options->output];
    struct levels_back levels = invert_normalization(&options->task, output->is_integer);
    enum task_picture kind = options->task.picture;
    struct result_picture picture;
    struct grid grid;

    if (grid_of_sample(sample, &grid, error)) {
        return error->status;
    }
    if (!kind) {
        kind = grid.channels == 1            ? TASK_PICTURE_GRAY
               : options->color == COLOR_BGR ? TASK_PICTURE_BGR
                                             : TASK_PICTURE_RGB;
    }
    int64_t channels = kind == TASK_PICTURE_RGB || kind == TASK_PICTURE_BGR ? 3 : 1;
    if (grid.channels != channels) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "output \"%.200s\" has %" PRId64
                        " channels, but its picture needs %" PRId64,
                        output->name, grid.channels, channels);
    }
    opd_status status =
        kind == TASK_PICTURE_ALPHA
            ? draw_cutout(sample, &grid, &levels, &picture, error)
            : draw_output(sample, &grid, &levels, kind == TASK_PICTURE_BGR, &picture, error);
    return status ? status : result_picture_finish(&picture, sample, results, error);
}

#include "daemon/worker/tasks/grid.h"

#include <math.h>

#include "proto/util/text.h"

opd_status grid_of_sample(const struct task_sample *sample, struct grid *grid, opd_error *error)
{
    const struct output_view *output = &sample->outputs[sample->options->output];
    enum axes input = sample->options->layout;
    bool last = input == AXES_NHWC || input == AXES_HWC;
    bool batched = layout_axis(input, 'n') >= 0;
    enum axes layout = output->rank == 4 ? (last ? AXES_NHWC : AXES_NCHW)
                       : batched         ? AXES_NHW
                                         : input;
    int channels = layout_axis(layout, 'c');

    if ((output->rank != 3 && output->rank != 4) ||
        layout_size(layout, 'n', output->shape) != sample->rows ||
        opd_shape_count(output->rank, output->shape) == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "%s needs an output of shape %s or [N,H,W], and \"%.200s\" has shape %s",
                        task_name(sample->options->request->type), last ? "[N,H,W,C]" : "[N,C,H,W]",
                        output->name, list_text(output->rank, output->shape).text);
    }
    *grid = (struct grid){
        .data = view_at(output, sample->row, 0),
        .channels = layout_size(layout, 'c', output->shape),
        .channel_stride = channels < 0 ? 0 : output->strides[channels],
    };
    for (int axis = 0; axis < 2; axis++) {
        int place = layout_axis(layout, axis == AXIS_X ? 'w' : 'h');

        grid->size[axis] = output->shape[place];
        grid->stride[axis] = output->strides[place];
    }
    return OPD_OK;
}

bool grid_find_taps(const struct grid *grid, const struct transform *transform,
                    struct rectangle part, struct pool *pool, struct grid_tap *taps[2])
{
    for (int axis = 0; axis < 2; axis++) {
        int64_t cells = grid->size[axis];
        double side = (double)transform->size[axis];

        taps[axis] = pool_allocate(pool, (size_t)part.size[axis], sizeof **taps);
        if (!taps[axis]) {
            return false;
        }
        for (int64_t i = 0; i < part.size[axis]; i++) {
            double center = (double)(part.start[axis] + i) + 0.5;
            double in_sample = (center - transform->offset[axis]) / transform->scale[axis];
            double place = fmin(fmax(in_sample * (double)cells / side - 0.5, 0), (double)cells - 1);
            int64_t low = (int64_t)place;

            taps[axis][i] =
                (struct grid_tap){low, low + (low + 1 < cells), (float)(place - (double)low),
                                  in_sample < 0 || in_sample > side};
        }
    }
    return true;
}

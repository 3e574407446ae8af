/* YOLOX. Each cell of its grids has an offset, the logarithm of a size, its objectness and a
 * probability for each class. */
#include <math.h>

#include "daemon/worker/decoders/yolo_head.h"

static bool fits(const struct decoding *decoding)
{
    const struct output_view *cells = decoding->outputs;

    return VIEW_HAS_SHAPE(cells, decoding->rows, yolo_cells(decoding), PORT_FREE) &&
           size_reaches(cells->shape[2], 6) && yolo_width_fits(decoding, cells->shape[2], 5, true);
}

static void read_cell(struct decoding *decoding, const float *values, int64_t x, int64_t y,
                      float cell)
{
    int64_t stride = decoding->outputs->strides[2];

    if (!decoding_passes(decoding, values[4 * stride])) {
        return;
    }
    float center[] = {(values[0] + (float)x) * cell, (values[stride] + (float)y) * cell,
                      expf(values[2 * stride]) * cell, expf(values[3 * stride]) * cell};
    int64_t best = best_index(values + 5 * stride, stride, decoding->outputs->shape[2] - 5);
    (void)decoding_add(decoding, box_from_center(center, 1),
                       values[4 * stride] * values[(5 + best) * stride], (float)best);
}

static void read_cells(struct decoding *decoding)
{
    int64_t next = 0;

    for (int64_t cell = 8; cell <= 32; cell *= 2) {
        for (int64_t y = 0; y * cell < decoding->size[AXIS_Y]; y++) {
            for (int64_t x = 0; x * cell < decoding->size[AXIS_X]; x++) {
                read_cell(decoding, view_at(decoding->outputs, decoding->row, next++), x, y,
                          (float)cell);
            }
        }
    }
}

static const struct box_layout cells = {
    "[N,A,5+C] with a row for each cell of strides 8, 16 and 32", 0.45, fits, read_cells};

static const struct preprocess top_left = {
    .color = COLOR_BGR,
    .resize = {640, 640},
    .fit = FIT_LETTERBOX,
    .align = ALIGN_TOP_LEFT,
    .multiple = 32,
    .pad = {114, 114, 114},
    .background = {255, 255, 255},
    .scale = 1,
    .std = {1, 1, 1},
};

const struct decoder decoder_yolox = {
    .names = {"yolox"},
    .layouts = {&cells},
    .preprocess = &top_left,
};

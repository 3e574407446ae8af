/* YOLOv7: YOLOv5's layout, rows that have been suppressed, or three grids that are undecoded but
 * for their sigmoid. */
#include "daemon/worker/decoders/yolo_head.h"

enum {
    GRIDS = 3,
    ANCHORS = 3 /* of a cell */
};

static const float anchor_sizes[GRIDS][ANCHORS][2] = {
    {{12, 16}, {19, 36}, {40, 28}},
    {{36, 75}, {76, 55}, {72, 146}},
    {{142, 110}, {192, 243}, {459, 401}},
};

static bool grids_fit(const struct decoding *decoding)
{
    bool fit = decoding->output_count == GRIDS;

    for (int i = 0; fit && i < GRIDS; i++) {
        const struct output_view *grid = &decoding->outputs[i];

        fit = VIEW_HAS_SHAPE(grid, decoding->rows, PORT_FREE, PORT_FREE, PORT_FREE) &&
              (grid->shape[1] == PORT_FREE ||
               (grid->shape[1] % ANCHORS == 0 && grid->shape[1] / ANCHORS > 5));
    }
    return fit;
}

static void read_anchor(struct decoding *decoding, int level, int anchor, int64_t x, int64_t y)
{
    const struct output_view *grid = &decoding->outputs[level];
    int64_t width = grid->shape[1] / ANCHORS;
    int64_t stride = grid->strides[1];
    const float *values =
        view_at(grid, decoding->row, anchor * width) + y * grid->strides[2] + x * grid->strides[3];

    if (!decoding_passes(decoding, values[4 * stride])) {
        return;
    }
    float cell = (float)(8 << level);
    float center[] = {
        (2 * values[0] - 0.5F + (float)x) * cell,
        (2 * values[stride] - 0.5F + (float)y) * cell,
        4 * values[2 * stride] * values[2 * stride] * anchor_sizes[level][anchor][AXIS_X],
        4 * values[3 * stride] * values[3 * stride] * anchor_sizes[level][anchor][AXIS_Y],
    };
    int64_t best = best_index(values + 5 * stride, stride, width - 5);
    (void)decoding_add(decoding, box_from_center(center, 1),
                       values[4 * stride] * values[(5 + best) * stride], (float)best);
}

static void read_grids(struct decoding *decoding)
{
    for (int level = 0; level < GRIDS; level++) {
        const int64_t *shape = decoding->outputs[level].shape;

        for (int64_t i = 0; i < ANCHORS * shape[2] * shape[3]; i++) {
            read_anchor(decoding, level, (int)(i / shape[3] / shape[2]), i % shape[3],
                        i / shape[3] % shape[2]);
        }
    }
}

static void read_rows(struct decoding *decoding)
{
    yolo_read_flat_rows(decoding, 6, 5);
}

const struct box_layout yolov7_grids = {"three of [N,3*(5+C),H,W]", 0.45, grids_fit, read_grids};
const struct box_layout yolov7_rows = {"[M,7]", 1, yolo_flat_rows_fit, read_rows};

const struct decoder decoder_yolov7 = {
    .names = {"yolov7"},
    .layouts = {&yolov5_anchors, &yolov7_rows, &yolov7_grids},
    .preprocess = &yolo_letterbox,
};

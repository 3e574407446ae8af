/* YOLOv5. Each anchor has a centre, a size, its objectness and a probability for each class. */
#include "daemon/worker/decoders/yolo_head.h"

static bool fits(const struct decoding *decoding)
{
    const struct output_view *anchors = decoding->outputs;

    if (!VIEW_HAS_SHAPE(anchors, decoding->rows, PORT_FREE, PORT_FREE) ||
        !yolo_width_fits(decoding, anchors->shape[2], 5, true)) {
        return false;
    }
    /* A cell has three anchors. With one class, a row is as wide as YOLOv10's. */
    return !decoding->guessing || decoding->task->classes > 1 ||
           anchors->shape[1] >= 3 * yolo_cells(decoding);
}

static void read_anchors(struct decoding *decoding)
{
    const struct output_view *anchors = decoding->outputs;
    int64_t stride = anchors->strides[2];
    int64_t classes = anchors->shape[2] - 5 - yolo_begin(decoding, stride);

    for (int64_t i = 0; i < anchors->shape[1]; i++) {
        const float *values = view_at(anchors, decoding->row, i);
        float objectness = values[4 * stride];

        if (decoding_passes(decoding, objectness)) {
            int64_t best = best_index(values + 5 * stride, stride, classes);
            struct detection *detection =
                decoding_add(decoding, box_from_center(values, stride),
                             objectness * values[(5 + best) * stride], (float)best);

            yolo_attach(decoding, detection, values + (5 + classes) * stride);
        }
    }
}

const struct box_layout yolov5_anchors = {"[N,A,5+C]", 0.45, fits, read_anchors};

const struct decoder decoder_yolov5 = {
    .names = {"yolov5", "yolov6"},
    .layouts = {&yolov5_anchors},
    .preprocess = &yolo_letterbox,
};

/* YOLOv10, YOLO26, and Ultralytics' files with suppression inside. Each row has corners, a score
 * and a class. An oriented box has its centre and size instead of the corners. */
#include "daemon/worker/decoders/yolo_head.h"

static bool fits(const struct decoding *decoding)
{
    const struct output_view *rows = decoding->outputs;

    return VIEW_HAS_SHAPE(rows, decoding->rows, PORT_FREE, PORT_FREE) &&
           yolo_width_fits(decoding, rows->shape[2], 6, false) &&
           (!decoding->guessing || rows->shape[1] < yolo_cells(decoding));
}

static void read_rows(struct decoding *decoding)
{
    const struct output_view *rows = decoding->outputs;
    int64_t stride = rows->strides[2];

    (void)yolo_begin(decoding, stride);
    for (int64_t i = 0; i < rows->shape[1]; i++) {
        const float *values = view_at(rows, decoding->row, i);
        struct box box = (decoding->oriented ? box_from_center : box_from_corners)(values, stride);

        yolo_attach(decoding, decoding_add(decoding, box, values[4 * stride], values[5 * stride]),
                    values + 6 * stride);
    }
}

const struct box_layout yolov10_rows = {"[N,M,6]", 1, fits, read_rows};

const struct decoder decoder_yolov10 = {
    .names = {"yolov10", "yolo26", "end2end"},
    .layouts = {&yolov10_rows},
    .preprocess = &yolo_letterbox,
};

/* Any YOLO whose shapes tell its layout. Frigate calls this yolo-generic. */
#include "daemon/worker/decoders/yolo_head.h"

const struct decoder decoder_yolo = {
    .names = {"yolo", "yologeneric"},
    .layouts = {&yolov7_grids, &yolov7_rows, &yolov5_anchors, &yolov10_rows, &yolov8_anchors},
    .preprocess = &yolo_letterbox,
    .guesses = true,
};

/* YOLOv8, YOLOv9 and YOLO11. Each anchor has a centre, a size and a probability for each class. */
#include "daemon/worker/decoders/yolo_head.h"

enum {
    BLOCK = 512 /* anchors whose scores are compared together */
};

/* As [N,4+C,A]. Of YOLOv9's two heads, the first only helps training. */
static struct output_view find_anchors(const struct decoding *decoding)
{
    const struct output_view *head = decoding_output(decoding, 1);

    head = head && head->rank == 3 ? head : decoding->outputs;
    bool upright = yolo_width_fits(decoding, head->shape[1], 4, true);
    bool turned = head->rank == 3 && yolo_width_fits(decoding, head->shape[2], 4, true);
    /* Where no labels tell, there are more anchors than classes. */
    return turned && (!upright || (head->shape[2] < head->shape[1] && head->shape[2] != PORT_FREE))
               ? view_swap(*head, 1, 2)
               : *head;
}

static bool fits(const struct decoding *decoding)
{
    struct output_view anchors = find_anchors(decoding);

    return VIEW_HAS_SHAPE(&anchors, decoding->rows, PORT_FREE, PORT_FREE) &&
           yolo_width_fits(decoding, anchors.shape[1], 4, true);
}

/* Few scores pass, so the branch is well predicted. Memory is read in the order that it lies in. */
static void mark_anchors(const float *scores, const int64_t *strides, int64_t classes,
                         int64_t count, float least, bool *marks)
{
    if (strides[2] < strides[1]) {
        for (int64_t index = 0; index < classes; index++) {
            for (int64_t i = 0; i < count; i++) {
                if (scores[index * strides[1] + i * strides[2]] > least) {
                    marks[i] = true;
                }
            }
        }
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        for (int64_t index = 0; index < classes; index++) {
            if (scores[index * strides[1] + i * strides[2]] > least) {
                marks[i] = true;
            }
        }
    }
}

static void read_anchors(struct decoding *decoding)
{
    struct output_view anchors = find_anchors(decoding);
    int64_t stride = anchors.strides[1];
    int64_t classes = anchors.shape[1] - 4 - yolo_begin(decoding, stride);

    for (int64_t first = 0; first < anchors.shape[2]; first += BLOCK) {
        const float *block = view_at(&anchors, decoding->row, 0) + first * anchors.strides[2];
        int64_t count = anchors.shape[2] - first < BLOCK ? anchors.shape[2] - first : BLOCK;
        bool marks[BLOCK] = {0};

        mark_anchors(block + 4 * stride, anchors.strides, classes, count,
                     (float)decoding->task->min_score, marks);
        for (int64_t i = 0; i < count; i++) {
            if (!marks[i]) {
                continue;
            }
            const float *values = block + i * anchors.strides[2];
            int64_t best = best_index(values + 4 * stride, stride, classes);
            struct detection *detection = decoding_add(decoding, box_from_center(values, stride),
                                                       values[(4 + best) * stride], (float)best);

            yolo_attach(decoding, detection, values + (4 + classes) * stride);
        }
    }
}

const struct box_layout yolov8_anchors = {"[N,4+C,A]", 0.7, fits, read_anchors};

const struct decoder decoder_yolov8 = {
    .names = {"yolov8", "yolov9", "yolo11", "yolo12"},
    .layouts = {&yolov8_anchors},
    .preprocess = &yolo_letterbox,
};

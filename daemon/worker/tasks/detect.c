/* From a detector's outputs to a sample's list of detections, in the picture's own pixels. */
#include <math.h>

#include "daemon/base/memory.h"
#include "daemon/worker/decoders/decoders.h"
#include "daemon/worker/tasks/instance_mask.h"
#include "daemon/worker/tasks/suppress.h"
#include "daemon/worker/tasks/task_sample.h"

static double to_picture(const struct transform *transform, int axis, double place)
{
    return place * transform->scale[axis] + transform->offset[axis];
}

/* NaN goes to the start. */
static double clip(const struct transform *transform, int axis, double place)
{
    double start = (double)transform->region.start[axis];

    return fmin(fmax(place, start), start + (double)transform->region.size[axis]);
}

/* Gives the centre, width, height and angle, and in `box` the corners that enclose that. */
static void place_oriented(const struct transform *transform, const struct detection *detection,
                           double *oriented, double *box)
{
    const struct box *from = &detection->box;
    const double *scale = transform->scale;
    double cosine = cosf(detection->angle);
    double sine = sinf(detection->angle);

    oriented[0] = to_picture(transform, AXIS_X, ((double)from->x1 + from->x2) / 2);
    oriented[1] = to_picture(transform, AXIS_Y, ((double)from->y1 + from->y2) / 2);
    oriented[2] =
        ((double)from->x2 - from->x1) * hypot(cosine * scale[AXIS_X], sine * scale[AXIS_Y]);
    oriented[3] =
        ((double)from->y2 - from->y1) * hypot(sine * scale[AXIS_X], cosine * scale[AXIS_Y]);
    oriented[4] = atan2(sine * scale[AXIS_Y], cosine * scale[AXIS_X]);
    for (int axis = 0; axis < 2; axis++) {
        double reach = (fabs(oriented[2 + axis] * cos(oriented[4])) +
                        fabs(oriented[3 - axis] * sin(oriented[4]))) /
                       2;

        box[axis] = oriented[axis] - reach;
        box[2 + axis] = oriented[axis] + reach;
    }
}

static void pack_keypoints(const struct decoding *decoding, const struct transform *transform,
                           const float *values, struct pack *results)
{
    int64_t stride = decoding->keypoint_strides[1];
    bool has_score = decoding->keypoint_shape[1] > 2;

    pack_array(results, "keypoints");
    for (int64_t i = 0; i < decoding->keypoint_shape[0]; i++) {
        const float *point = values + i * decoding->keypoint_strides[0];
        double placed[] = {
            clip(transform, AXIS_X, to_picture(transform, AXIS_X, point[0])),
            clip(transform, AXIS_Y, to_picture(transform, AXIS_Y, point[stride])),
            !has_score                    ? 1
            : isfinite(point[2 * stride]) ? point[2 * stride]
                                          : 0,
        };

        pack_doubles(results, NULL, 3, placed);
    }
    pack_end(results);
}

static void pack_mask(const struct transform *transform, const struct mask_runs *runs,
                      struct pack *results)
{
    int64_t size[] = {transform->picture_size[AXIS_Y], transform->picture_size[AXIS_X]};

    pack_map(results, "mask");
    pack_ints(results, "size", 2, size);
    pack_ints(results, "counts", runs->count, runs->counts);
    pack_end(results);
}

static bool pack_detection(const struct task_sample *sample, const struct decoding *decoding,
                           const struct detection *detection, struct pool *pool,
                           struct pack *results)
{
    const struct transform *transform = &sample->transform;
    const struct port *port = sample->options->port;
    const struct box *from = &detection->box;
    double box[] = {
        to_picture(transform, AXIS_X, from->x1), to_picture(transform, AXIS_Y, from->y1),
        to_picture(transform, AXIS_X, from->x2), to_picture(transform, AXIS_Y, from->y2)};
    bool has_mask = decoding->masks && sample->options->request->masks;
    struct mask_runs runs = {0};
    double oriented[5];

    if (decoding->oriented) {
        place_oriented(transform, detection, oriented, box);
    }
    for (int i = 0; i < 4; i++) {
        box[i] = clip(transform, i % 2, i < 2 ? box[i] : fmax(box[i], box[i - 2]));
    }
    if (has_mask && !instance_mask_encode(decoding, detection, transform, box, pool, &runs)) {
        return false;
    }
    /* To YOLO, an instance without a pixel is none. */
    if (has_mask && decoding->weight_stride && runs.count < 2) {
        return true;
    }
    pack_map(results, NULL);
    pack_int(results, "index", detection->index);
    pack_string(results, "label",
                (size_t)detection->index < port->label_count ? port->labels[detection->index]
                                                             : NULL);
    pack_double(results, "score", detection->score);
    pack_doubles(results, "box", 4, box);
    if (decoding->oriented) {
        pack_doubles(results, "oriented_box", 5, oriented);
    }
    if (decoding->keypoint_shape[0] > 0) {
        pack_keypoints(decoding, transform, detection->keypoints, results);
    }
    if (has_mask) {
        pack_mask(transform, &runs, results);
    }
    pack_end(results);
    return true;
}

opd_status detect_sample(const struct task_sample *sample, struct pack *results, opd_error *error)
{
    const struct task_options *options = sample->options;
    const struct box_layout *layout;
    struct decoding decoding = {
        .outputs = sample->outputs,
        .output_count = sample->output_count,
        .rows = sample->rows,
        .row = sample->row,
        .size = {sample->transform.size[AXIS_X], sample->transform.size[AXIS_Y]},
        .task = &options->task,
        .guessing = options->decoder->guesses,
        .classes = options->classes,
        .class_count = options->class_count,
        .pool = sample->scratch,
    };

    if (decoder_choose_layout(options->decoder, &decoding, &layout, error)) {
        return error->status;
    }
    layout->read(&decoding);
    suppress(&decoding, options->task.iou == SETTING_UNSET ? layout->iou : options->task.iou);
    pack_array(results, NULL);
    for (size_t i = 0; i < decoding.count && results->size <= sample->max_bytes; i++) {
        struct pool pool = {0};

        decoding.out_of_memory |=
            !pack_detection(sample, &decoding, &decoding.detections[i], &pool, results);
        pool_fini(&pool);
    }
    pack_end(results);
    return decoding.out_of_memory ? FAIL_NO_MEMORY(error) : OPD_OK;
}

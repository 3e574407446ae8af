#include "daemon/worker/tasks/suppress.h"

#include <math.h>
#include <stdlib.h>

#include "daemon/base/size.h"

enum {
    MOST_CANDIDATES = 30000 /* which bounds the quadratic work */
};

/* The normal distribution that has the mean and the covariance of an oriented box. */
struct gaussian {
    double x;
    double y;
    double xx;
    double yy;
    double xy;
    double determinant;
    bool suppressed;
};

static int best_first(const void *left, const void *right)
{
    const struct detection *a = left;
    const struct detection *b = right;

    if (a->score != b->score) {
        return a->score > b->score ? -1 : 1;
    }
    return a->order < b->order ? -1 : 1;
}

static float span(float a1, float a2, float b1, float b2)
{
    return (a2 < b2 ? a2 : b2) - (a1 > b1 ? a1 : b1);
}

static bool boxes_overlap(const struct box *a, const struct box *b, float iou)
{
    float width = span(a->x1, a->x2, b->x1, b->x2);
    float height = span(a->y1, a->y2, b->y1, b->y2);
    float areas = (a->x2 - a->x1) * (a->y2 - a->y1) + (b->x2 - b->x1) * (b->y2 - b->y1);

    return width > 0 && height > 0 && width * height / (areas - width * height) > iou;
}

static bool are_rivals(const struct decoding *decoding, size_t a, size_t b)
{
    return decoding->task->agnostic ||
           decoding->detections[a].index == decoding->detections[b].index;
}

static size_t keep_upright(struct decoding *decoding, size_t most, float iou)
{
    struct detection *all = decoding->detections;
    size_t kept = 0;

    for (size_t i = 0; i < decoding->count && kept < most; i++) {
        size_t better = 0;

        while (better < kept && !(are_rivals(decoding, better, i) &&
                                  boxes_overlap(&all[better].box, &all[i].box, iou))) {
            better++;
        }
        if (better == kept) {
            all[kept++] = all[i];
        }
    }
    return kept;
}

static struct gaussian gaussian_of(const struct detection *detection)
{
    const struct box *box = &detection->box;
    double along = pow((double)box->x2 - box->x1, 2) / 12;
    double across = pow((double)box->y2 - box->y1, 2) / 12;
    double cosine = cosf(detection->angle);
    double sine = sinf(detection->angle);

    return (struct gaussian){
        .x = ((double)box->x1 + box->x2) / 2,
        .y = ((double)box->y1 + box->y2) / 2,
        .xx = along * cosine * cosine + across * sine * sine,
        .yy = along * sine * sine + across * cosine * cosine,
        .xy = (along - across) * cosine * sine,
        .determinant = along * across,
    };
}

/* Whether their Bhattacharyya distance is below `limit`. */
static bool gaussians_overlap(const struct gaussian *a, const struct gaussian *b, double limit)
{
    double xx = a->xx + b->xx;
    double yy = a->yy + b->yy;
    double xy = a->xy + b->xy;
    double x = a->x - b->x;
    double y = a->y - b->y;
    double determinant = xx * yy - xy * xy;
    double apart = (yy * x * x - 2 * xy * x * y + xx * y * y) / (4 * determinant);

    return apart < limit &&
           apart + log(determinant / (4 * sqrt(a->determinant * b->determinant))) / 2 < limit;
}

/* The overlap is the probabilistic IoU, which is 1 less the Hellinger distance. These models are
 * tuned for Fast NMS, in which a box that is itself suppressed still suppresses others. */
static size_t keep_oriented(struct decoding *decoding, size_t most, double iou)
{
    struct gaussian *all = pool_allocate(decoding->pool, decoding->count, sizeof *all);
    double limit = -log(1 - (1 - iou) * (1 - iou));
    size_t kept = 0;
    size_t seen = 0;

    decoding->out_of_memory |= !all;
    for (; all && seen < decoding->count && kept < most; seen++) {
        all[seen] = gaussian_of(&decoding->detections[seen]);
        for (size_t better = 0; better < seen && !all[seen].suppressed; better++) {
            all[seen].suppressed = are_rivals(decoding, better, seen) &&
                                   gaussians_overlap(&all[better], &all[seen], limit);
        }
        kept += !all[seen].suppressed;
    }
    kept = 0;
    for (size_t i = 0; i < seen; i++) {
        if (!all[i].suppressed) {
            decoding->detections[kept++] = decoding->detections[i];
        }
    }
    return kept;
}

void suppress(struct decoding *decoding, double iou)
{
    size_t most = (size_t)decoding->task->max_detections;

    if (decoding->count == 0) {
        return;
    }
    qsort(decoding->detections, decoding->count, sizeof *decoding->detections, best_first);
    decoding->count =
        size_min(decoding->count, decoding->limit ? decoding->limit : MOST_CANDIDATES);
    if (iou >= 1) {
        decoding->count = size_min(decoding->count, most);
    } else {
        decoding->count = decoding->oriented ? keep_oriented(decoding, most, iou)
                                             : keep_upright(decoding, most, (float)iou);
    }
}

#include "client/opctl/output/box_agreement.h"

#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"

#include <inttypes.h>
#include <math.h>

#define LEAST_OVERLAP 0.5

static double area(const double *box)
{
    return fmax(box[2] - box[0], 0) * fmax(box[3] - box[1], 0);
}

/* Intersection over union. Boxes in the padding have no area, and any two of them match. */
static double overlap(const double *a, const double *b)
{
    double common =
        area((double[]){fmax(a[0], b[0]), fmax(a[1], b[1]), fmin(a[2], b[2]), fmin(a[3], b[3])});
    double either = area(a) + area(b) - common;

    return either > 0 ? common / either : 1;
}

/* As in COCO's evaluation, the best box chooses first, among the free ones of its class. */
void box_agreement_add(struct box_agreement *agreement, const opd_reply *full,
                       const opd_reply *reduced)
{
    size_t count = opd_reply_detection_count(reduced, 0);
    opd_detection *others = arena_array(count + 1, sizeof *others);
    bool *taken = arena_array(count + 1, sizeof *taken);
    opd_detection wanted;

    for (size_t j = 0; j < count; j++) {
        (void)opd_reply_detection(reduced, 0, j, &others[j]);
    }
    for (size_t i = 0; opd_reply_detection(full, 0, i, &wanted); i++) {
        double most = LEAST_OVERLAP;
        size_t best = count;

        for (size_t j = 0; j < count; j++) {
            if (!taken[j] && others[j].index == wanted.index &&
                overlap(wanted.box, others[j].box) > most) {
                most = overlap(wanted.box, others[j].box);
                best = j;
            }
        }
        taken[best] = true;
        agreement->boxes += wanted.score > agreement->min_score;
        if (wanted.score > agreement->min_score && best < count) {
            agreement->matched++;
            agreement->overlaps += most;
            agreement->score_errors += fabs(wanted.score - others[best].score);
        }
    }
    for (size_t j = 0; j < count; j++) {
        agreement->added += !taken[j] && others[j].score > agreement->min_score;
    }
}

json_t *box_agreement_json(const struct box_agreement *agreement)
{
    double matched = agreement->matched > 0 ? (double)agreement->matched : NAN;

    return json_pack("{s:f, s:I, s:I, s:I, s:o, s:o}", "min_score", agreement->min_score, "boxes",
                     (json_int_t)agreement->boxes, "matched", (json_int_t)agreement->matched,
                     "added", (json_int_t)agreement->added, "mean_iou",
                     json_from_double(agreement->overlaps / matched), "mean_score_error",
                     json_from_double(agreement->score_errors / matched));
}

void box_agreement_print(const struct box_agreement *agreement, const char *precision)
{
    say("Of float32's %" PRId64 " boxes that score over %g, %s finds %" PRId64
        ", and it adds %" PRId64 ".",
        agreement->boxes, agreement->min_score, precision, agreement->matched, agreement->added);
    if (agreement->matched > 0) {
        say("Their mean overlap (IoU) is %.3f, and their scores differ by %.3f.",
            agreement->overlaps / (double)agreement->matched,
            agreement->score_errors / (double)agreement->matched);
    }
}

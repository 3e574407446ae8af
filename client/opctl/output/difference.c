#include "client/opctl/output/difference.h"

#include "client/opctl/util/element.h"

#include <math.h>
#include <string.h>

#define CONFIDENT 0.5

static double value_at(const opd_tensor *tensor, int64_t index)
{
    return element_at(tensor, element_offset(tensor, index));
}

static void add_element(struct difference *difference, double full, double reduced)
{
    bool equal = full == reduced || (isnan(full) && isnan(reduced));

    difference->elements++;
    difference->unequal += !equal;
    if (!isfinite(full) || !isfinite(reduced)) {
        difference->not_finite += !equal;
        return;
    }
    difference->largest_error = fmax(difference->largest_error, fabs(full - reduced));
    difference->largest_value = fmax(difference->largest_value, fabs(full));
    difference->squared_errors += (full - reduced) * (full - reduced);
    difference->squared_values += full * full;
}

/* Floats of shape [N,C] or [N,C,1,...], with classes to choose from. */
static bool holds_scores(const opd_tensor *tensor)
{
    return (tensor->dtype == OPD_FLOAT32 || tensor->dtype == OPD_FLOAT16 ||
            tensor->dtype == OPD_BFLOAT16 || tensor->dtype == OPD_FLOAT64) &&
           tensor->rank >= 2 && tensor->shape[1] > 1 &&
           opd_shape_count(tensor->rank - 2, tensor->shape + 2) == 1;
}

/* The first of equals, as in the daemon's own ranking. */
static int64_t top_class(const opd_tensor *scores, int64_t sample, double *best)
{
    int64_t top = 0;

    *best = -INFINITY;
    for (int64_t class = 0; class < scores->shape[1]; class ++) {
        double score = value_at(scores, sample * scores->shape[1] + class);

        if (score > *best) {
            *best = score;
            top = class;
        }
    }
    return top;
}

void difference_add(struct difference *difference, const opd_tensor *full,
                    const opd_tensor *reduced, const char *file, json_t *changes)
{
    if (full->rank != reduced->rank ||
        memcmp(full->shape, reduced->shape, full->rank * sizeof full->shape[0]) != 0) {
        difference->other_shapes++;
        return;
    }
    for (int64_t i = 0, count = opd_shape_count(full->rank, full->shape); i < count; i++) {
        add_element(difference, value_at(full, i), value_at(reduced, i));
    }
    for (int64_t sample = 0; holds_scores(full) && sample < full->shape[0]; sample++) {
        double score;
        double ignored;
        int64_t wanted = top_class(full, sample, &score);
        int64_t got = top_class(reduced, sample, &ignored);
        bool confident = difference->probabilities && score > CONFIDENT;

        difference->top.samples++;
        difference->top.same += got == wanted;
        difference->confident.samples += confident;
        difference->confident.same += confident && got == wanted;
        if (got != wanted) {
            json_array_append_new(changes,
                                  json_pack("{s:o, s:I, s:I, s:o, s:I}", "file",
                                            json_from_text(file), "sample", (json_int_t)sample,
                                            "float32_class", (json_int_t)wanted, "float32_score",
                                            json_from_double(score), "class", (json_int_t)got));
        }
    }
}

static json_t *agreement_json(struct agreement agreement, bool known)
{
    return known ? json_pack("{s:I, s:I}", "samples", (json_int_t)agreement.samples, "same",
                             (json_int_t)agreement.same)
                 : json_null();
}

static json_t *ratio_json(double part, double whole)
{
    return json_from_double(part == 0 ? 0 : part / whole);
}

json_t *difference_json(const struct difference *difference)
{
    bool ranked = difference->top.samples > 0;

    return json_pack(
        "{s:I, s:I, s:I, s:I, s:o, s:o, s:o, s:o, s:o}", "elements",
        (json_int_t)difference->elements, "unequal", (json_int_t)difference->unequal, "not_finite",
        (json_int_t)difference->not_finite, "other_shapes", (json_int_t)difference->other_shapes,
        "max_error", json_from_double(difference->largest_error), "max_relative_error",
        ratio_json(difference->largest_error, difference->largest_value), "rms_relative_error",
        ratio_json(sqrt(difference->squared_errors), sqrt(difference->squared_values)), "top_class",
        agreement_json(difference->top, ranked), "confident_top_class",
        agreement_json(difference->confident, ranked && difference->probabilities));
}

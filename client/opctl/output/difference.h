/* How far one output in a lower precision lies from the same in float32, over many runs. */
#ifndef OPCTL_OUTPUT_DIFFERENCE_H
#define OPCTL_OUTPUT_DIFFERENCE_H

#include "client/opctl/util/json.h"

struct agreement {
    int64_t samples;
    int64_t same;
};

struct difference {
    bool probabilities; /* set by the caller; all else starts at zero */
    int64_t elements;
    int64_t unequal;
    int64_t not_finite;   /* unequal, and NaN or infinite on a side; left out of the errors */
    int64_t other_shapes; /* runs that could not be compared */
    double largest_error;
    double largest_value;
    double squared_errors;
    double squared_values;
    struct agreement top;
    struct agreement confident; /* where float32's top probability is over a half */
};

/* Appends {file, sample, float32_class, float32_score, class} to `changes` for each sample whose
 * top class differs. */
void difference_add(struct difference *difference, const opd_tensor *full,
                    const opd_tensor *reduced, const char *file, json_t *changes);

json_t *difference_json(const struct difference *difference);

#endif

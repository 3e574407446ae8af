/* The clock, and the quantiles of measured times. */
#ifndef OPCTL_UTIL_TIMING_H
#define OPCTL_UTIL_TIMING_H

#include <stddef.h>

enum {
    MOST_RUNS = 1000000,
};

double now_us(void);
/* The sample that this share of them do not exceed. Sorts the samples, of which there is one at
 * least. */
double quantile(double *samples, size_t count, double share);

#endif

#include "client/opctl/util/timing.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

double now_us(void)
{
    struct timespec now = {0};

    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double quantile(double *samples, size_t count, double share)
{
    size_t place = (size_t)ceil(share * (double)count);

    qsort(samples, count, sizeof *samples, compare_doubles);
    return samples[place > 0 ? place - 1 : 0];
}

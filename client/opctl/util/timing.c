#include "client/opctl/timing.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

enum {
    DEFAULT_WARMUP = 3,
};

double now_us(void)
{
    struct timespec now = {0};

    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

void warm_up(struct session *session, const opd_request *request)
{
    int64_t runs = option_int(session->options, OPTION_WARMUP, DEFAULT_WARMUP, 0, MOST_RUNS);

    for (int64_t run = 0; run < runs; run++) {
        opd_reply_free(session_call(session, request));
    }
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

/* What profile and bench share. */
#ifndef OPCTL_TIMING_H
#define OPCTL_TIMING_H

#include "client/opctl/session.h"

enum {
    MOST_RUNS = 1000000,
};

double now_us(void);

/* Sends the request as often as --warmup says. */
void warm_up(struct session *session, const opd_request *request);

/* The sample that this share of them do not exceed. Sorts the samples, of which there is one at
 * least. */
double quantile(double *samples, size_t count, double share);

#endif

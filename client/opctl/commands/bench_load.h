/* `bench` with --concurrency or --rate. */
#ifndef OPCTL_BENCH_LOAD_H
#define OPCTL_BENCH_LOAD_H

#include "client/opctl/session.h"

/* Fails if the options of a load test are mixed with others. */
bool bench_wants_load(const struct options *options);

void bench_load(struct session *session);

#endif

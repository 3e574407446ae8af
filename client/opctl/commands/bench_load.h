/* `bench` with --concurrency or --rate. */
#ifndef OPCTL_COMMANDS_BENCH_LOAD_H
#define OPCTL_COMMANDS_BENCH_LOAD_H

#include "client/opctl/io/daemon.h"

/* Fails if the options of a load test are mixed with others. */
bool bench_wants_load(const struct options *options);

void bench_load(struct cli *cli);

#endif

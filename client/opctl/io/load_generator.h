/* Sends one request over and over on several connections, and records what comes back. */
#ifndef OPCTL_IO_LOAD_GENERATOR_H
#define OPCTL_IO_LOAD_GENERATOR_H

#include "client/opctl/io/daemon.h"

/* Either `concurrency` or `rate` is set. Sending ends at whichever limit comes first. */
struct load_pattern {
    size_t concurrency; /* a closed loop: each reply sets off the next request */
    double rate;        /* an open loop: requests a second, whatever comes back */
    size_t connections;
    double seconds;
    size_t requests;
    size_t request_bytes; /* roughly */
};

/* Requests that ended alike. */
struct outcome {
    double *latencies_us; /* from when each was due to be sent */
    size_t count;
    size_t capacity;
    const char *message; /* of the first failure */
};

struct load_results {
    struct outcome outcomes[OPD_INTERNAL + 1]; /* by status */
    size_t *batches;                           /* successes, by the samples that they ran with */
    size_t batch_limit;
    size_t sent;
    size_t unsent;  /* were due, but the sender had fallen behind */
    double seconds; /* until the last request was sent and the last success had come */
};

struct load_results load_generator_run(const struct load_pattern *pattern, struct cli *cli,
                                       const opd_request *request);
void load_results_fini(struct load_results *results);

#endif

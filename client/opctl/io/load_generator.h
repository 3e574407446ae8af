/* Sends one request over and over on several connections, and records what comes back. */
#ifndef OPCTL_TRAFFIC_H
#define OPCTL_TRAFFIC_H

#include "client/opctl/session.h"

/* Either `concurrency` or `rate` is set. Sending ends at whichever limit comes first. */
struct traffic {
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

struct tally {
    struct outcome outcomes[OPD_INTERNAL + 1]; /* by status */
    size_t *batches;                           /* successes, by the samples that they ran with */
    size_t batch_limit;
    size_t sent;
    size_t unsent;  /* were due, but the sender had fallen behind */
    double seconds; /* until the last request was sent and the last success had come */
};

struct tally traffic_run(const struct traffic *traffic, struct session *session,
                         const opd_request *request);
void tally_fini(struct tally *tally);

#endif

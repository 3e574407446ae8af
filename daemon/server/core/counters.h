/* What has been served: the figures behind `stats`, /metrics and the HTTP statistics. */
#ifndef SERVER_CALLS_COUNTERS_H
#define SERVER_CALLS_COUNTERS_H

#include <sys/queue.h>

#include "proto/pack.h"

enum {
    HISTOGRAM_BOUNDS = 71,                /* ten to a decade, from 10 µs to 100 s */
    OUTCOME_ABANDONED = OPD_INTERNAL + 1, /* the client left; other outcomes are statuses */
    OUTCOME_COUNT,
};

/* Of durations. Bucket i is at most histogram_bound_us(i), and the last has no bound. */
struct histogram {
    int64_t buckets[HISTOGRAM_BOUNDS + 1];
    int64_t count;
    int64_t sum_us;
};

struct batch_tally {
    int64_t runs;
    int64_t compute_us;
};

/* Of infer or run_op requests. Zeroed counters are ready. */
struct counters {
    int64_t outcomes[OUTCOME_COUNT];
    int64_t samples;
    int64_t conversions;
    int64_t conversion_bytes;
    int64_t failed_us;          /* from arrival to answer, summed over failures */
    int64_t request_compute_us; /* each request's job, so a shared one counts for each */
    int64_t last_answer_ms;     /* since 1970; 0 before the first */
    struct histogram latency;   /* of each success, from arrival to answer */
    struct histogram queue;     /* of each request that ran */
    struct histogram compute;   /* of each run */

    struct batch_tally *batches; /* by the number of samples in a run */
    size_t batch_limit;          /* their number */
};

/* A model's version, whose counters outlive any one load of it. */
struct account {
    struct counters counters; /* first, so that ledger_close() finds the account */
    int64_t version;
    unsigned users;
    TAILQ_ENTRY(account) link;
    char name[];
};

struct ledger {
    TAILQ_HEAD(account_list, account) accounts;
    struct counters run_op;
    struct counters unrouted; /* refused before they reached a ready model; only `outcomes` */
};

void ledger_init(struct ledger *ledger);
void ledger_fini(struct ledger *ledger);

/* Every load of one version gets the same counters. NULL if out of memory. */
struct counters *ledger_open(struct ledger *ledger, const char *name, int64_t version);
void ledger_close(struct counters *counters); /* takes NULL */

void count_answer(struct counters *counters, opd_status status, int64_t latency_us);
void count_abandoned(struct counters *counters);

/* A job, whose samples were cut into runs of about equal length. */
void count_runs(struct counters *counters, int64_t runs, int64_t samples, int64_t compute_us);

/* Requests that were answered, and those among them that failed. */
int64_t counters_requests(const struct counters *counters);
int64_t counters_failures(const struct counters *counters);

/* Adds the keys of `stats` to the open map. */
void counters_pack(const struct counters *counters, struct pack *pack);

const char *outcome_name(int outcome);

int64_t histogram_bound_us(size_t bucket);
void histogram_add(struct histogram *histogram, int64_t duration_us);

#endif

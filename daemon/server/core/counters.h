/* What has been served: the figures behind `stats` and the metrics. */
#ifndef SERVER_CORE_COUNTERS_H
#define SERVER_CORE_COUNTERS_H

#include <sys/queue.h>

#include "proto/msgpack/pack.h"

enum {
    HISTOGRAM_BOUNDS = 71,                 /* ten to a decade, from 10 µs to 100 s */
    OUTCOME_ABANDONED = OPD_CANCELLED + 1, /* the client left; other outcomes are statuses */
    OUTCOME_COUNT,
};

/* Of durations. Bucket i is at most histogram_bound_us(i), and the last has no bound. */
struct histogram {
    int64_t buckets[HISTOGRAM_BOUNDS + 1];
    int64_t count;
    int64_t sum_us;
};

struct batch_counters {
    int64_t runs;
    int64_t compute_us;
};

/* Of infer or run_op requests. Zeroed counters are ready. */
struct counters {
    int64_t outcomes[OUTCOME_COUNT];
    int64_t loads; /* by any worker */
    int64_t failed_loads;
    int64_t evictions;
    int64_t samples;
    int64_t conversions;
    int64_t conversion_bytes;
    int64_t failed_us;          /* from arrival to answer, summed over failures */
    int64_t request_compute_us; /* each request's job, so a shared one counts for each */
    int64_t last_answer_ms;     /* since 1970; 0 before the first */
    struct histogram latency;   /* of each success, from arrival to answer */
    struct histogram queue;     /* of each request that ran */
    struct histogram compute;   /* of each run */

    struct batch_counters *batches; /* by the number of samples in a run */
    size_t batch_limit;             /* their number */
};

/* A model's version, whose counters outlive any one load of it. */
struct model_counters {
    struct counters counters; /* first, so that counters_close() finds the rest */
    int64_t version;
    unsigned users;
    TAILQ_ENTRY(model_counters) link;
    char name[];
};

struct counter_table {
    TAILQ_HEAD(model_counters_list, model_counters) items;
    struct counters run_op;
    struct counters unrouted; /* refused before they reached a ready model; only `outcomes` */
};

void counter_table_init(struct counter_table *table);
void counter_table_fini(struct counter_table *table);

/* Every load of one version gets the same counters. NULL if out of memory. */
struct counters *counters_open(struct counter_table *table, const char *name, int64_t version);
void counters_close(struct counters *counters); /* takes NULL */

void count_answer(struct counters *counters, opd_status status, int64_t latency_us);

/* A job, whose samples were cut into runs of about equal length. */
void count_runs(struct counters *counters, int64_t runs, int64_t samples, int64_t compute_us);

/* Requests that were answered with a failure, unless their client cancelled them. */
int64_t counters_failures(const struct counters *counters);

/* Adds the keys of `stats` to the open map. */
void counters_pack(const struct counters *counters, struct pack *pack);

const char *outcome_name(int outcome);

int64_t histogram_bound_us(size_t bucket);
void histogram_add(struct histogram *histogram, int64_t duration_us);

#endif

#include "daemon/server/core/counters.h"

#include <opd/tensor.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "daemon/base/clock.h"
#include "daemon/base/size.h"
#include "daemon/server/config/config.h"

enum {
    UNUSED_COUNTERS = 256, /* of versions that are gone, kept in case they come back */
};

void counter_table_init(struct counter_table *table)
{
    *table = (struct counter_table){0};
    TAILQ_INIT(&table->items);
}

/* Frees the oldest items that have no user, until `keep` of them are left. */
static void forget(struct counter_table *table, size_t keep)
{
    size_t idle = 0;

    for (struct model_counters *item = TAILQ_LAST(&table->items, model_counters_list), *previous;
         item; item = previous) {
        previous = TAILQ_PREV(item, model_counters_list, link);
        if (item->users == 0 && ++idle > keep) {
            TAILQ_REMOVE(&table->items, item, link);
            free(item->counters.batches);
            free(item);
        }
    }
}

void counter_table_fini(struct counter_table *table)
{
    forget(table, 0);
    free(table->run_op.batches);
    counter_table_init(table);
}

struct counters *counters_open(struct counter_table *table, const char *name, int64_t version)
{
    struct model_counters *item = TAILQ_FIRST(&table->items);

    while (item && (item->version != version || strcmp(item->name, name) != 0)) {
        item = TAILQ_NEXT(item, link);
    }
    if (!item) {
        size_t size = strlen(name) + 1;

        forget(table, UNUSED_COUNTERS);
        item = calloc(1, sizeof *item + size);
        if (!item) {
            return NULL;
        }
        memcpy(item->name, name, size);
        item->version = version;
        TAILQ_INSERT_TAIL(&table->items, item, link);
    }
    item->users++;
    return &item->counters;
}

void counters_close(struct counters *counters)
{
    if (counters) {
        ((struct model_counters *)counters)->users--;
    }
}

int64_t histogram_bound_us(size_t bucket)
{
    static const int64_t steps[] = {10, 13, 16, 20, 25, 32, 40, 50, 64, 80};
    static const int64_t decades[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000};

    return steps[bucket % COUNT_OF(steps)] * decades[bucket / COUNT_OF(steps)];
}

static size_t bucket_of(int64_t duration_us)
{
    size_t bucket = 0;

    while (bucket < HISTOGRAM_BOUNDS && duration_us > histogram_bound_us(bucket)) {
        bucket++;
    }
    return bucket;
}

void histogram_add(struct histogram *histogram, int64_t duration_us)
{
    histogram->buckets[bucket_of(duration_us)]++;
    histogram->count++;
    histogram->sum_us += duration_us;
}

void count_answer(struct counters *counters, opd_status status, int64_t latency_us)
{
    struct timespec now = {0};

    (void)clock_gettime(CLOCK_REALTIME, &now);
    counters->last_answer_ms = (int64_t)now.tv_sec * 1000 + now.tv_nsec / NS_PER_MS;
    counters->outcomes[status]++;
    if (status == OPD_OK) {
        histogram_add(&counters->latency, latency_us);
    } else if (status != OPD_CANCELLED) {
        counters->failed_us += latency_us;
    }
}

static void count_batches(struct counters *counters, int64_t samples, int64_t runs, int64_t each_us)
{
    size_t size = size_min((size_t)samples, CONFIG_MAX_BATCH);

    if (runs == 0) {
        return;
    }
    if (size >= counters->batch_limit) {
        struct batch_counters *grown = realloc(counters->batches, (size + 1) * sizeof *grown);

        if (!grown) {
            return;
        }
        memset(grown + counters->batch_limit, 0,
               (size + 1 - counters->batch_limit) * sizeof *grown);
        counters->batches = grown;
        counters->batch_limit = size + 1;
    }
    counters->batches[size].runs += runs;
    counters->batches[size].compute_us += runs * each_us;
}

void count_runs(struct counters *counters, int64_t runs, int64_t samples, int64_t compute_us)
{
    if (runs <= 0) {
        return;
    }
    int64_t each_us = compute_us / runs;

    counters->compute.buckets[bucket_of(each_us)] += runs;
    counters->compute.count += runs;
    counters->compute.sum_us += compute_us;
    /* Samples that failed are not reported, but their run had at least one. */
    samples = samples > runs ? samples : runs;
    count_batches(counters, samples / runs + 1, samples % runs, each_us);
    count_batches(counters, samples / runs, runs - samples % runs, each_us);
}

int64_t counters_failures(const struct counters *counters)
{
    int64_t failures = 0;

    for (int outcome = OPD_OK + 1; outcome <= OPD_INTERNAL; outcome++) {
        failures += counters->outcomes[outcome];
    }
    return failures;
}

const char *outcome_name(int outcome)
{
    return outcome == OUTCOME_ABANDONED ? "abandoned" : opd_status_name((opd_status)outcome);
}

static void pack_latencies(struct pack *pack, const struct histogram *latency)
{
    pack_array(pack, "latencies");
    for (size_t i = 0; i <= HISTOGRAM_BOUNDS; i++) {
        if (latency->buckets[i] > 0) {
            pack_array(pack, NULL);
            pack_int(pack, NULL, i > 0 ? histogram_bound_us(i - 1) : 0);
            if (i < HISTOGRAM_BOUNDS) {
                pack_int(pack, NULL, histogram_bound_us(i));
            } else {
                pack_nil(pack, NULL);
            }
            pack_int(pack, NULL, latency->buckets[i]);
            pack_end(pack);
        }
    }
    pack_end(pack);
}

void counters_pack(const struct counters *counters, struct pack *pack)
{
    pack_int(pack, "requests", counters->outcomes[OPD_OK] + counters_failures(counters));
    pack_int(pack, "failures", counters_failures(counters));
    pack_int(pack, "samples", counters->samples);
    pack_int(pack, "runs", counters->compute.count);
    pack_int(pack, "conversions", counters->conversions);
    pack_int(pack, "conversion_bytes", counters->conversion_bytes);
    pack_int(pack, "queue_us", counters->queue.sum_us);
    pack_int(pack, "compute_us", counters->compute.sum_us);
    pack_map(pack, "outcomes");
    for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++) {
        if (counters->outcomes[outcome] > 0) {
            pack_int(pack, outcome_name(outcome), counters->outcomes[outcome]);
        }
    }
    pack_end(pack);
    pack_latencies(pack, &counters->latency);
    pack_array(pack, "batch_sizes");
    for (size_t size = 0; size < counters->batch_limit; size++) {
        int64_t pair[] = {(int64_t)size, counters->batches[size].runs};

        if (pair[1] > 0) {
            pack_ints(pack, NULL, COUNT_OF(pair), pair);
        }
    }
    pack_end(pack);
}

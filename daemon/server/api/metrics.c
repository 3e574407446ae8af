#include "daemon/server/api/metrics.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/size.h"
#include "daemon/server/core/list.h"
#include "daemon/server/workers/supervisor.h"
#include "proto/util/text.h"

enum {
    LONGEST_VALUE = 8 * NAME_MAX + 3, /* every byte as \\xNN, in quotes */
    SHORTEST_BOUND_US = 100,
};

struct label_value {
    char text[LONGEST_VALUE];
};

/* A model's version, or run_op. */
struct series {
    struct counters counters;
    int64_t queued;
    int64_t ready;
    int64_t resident;
    int64_t bytes;
    char labels[LONGEST_VALUE + 48];
};

struct page {
    FILE *file;
    const char *name; /* of the metric that is being written */
};

static struct label_value quoted(const char *text)
{
    char safe[4 * NAME_MAX + 1];
    struct label_value value = {"\""};
    char *to = value.text + 1;

    text_escape(safe, sizeof safe, text, strlen(text));
    for (const char *from = safe; *from; from++) {
        if (*from == '"' || *from == '\\') {
            *to++ = '\\';
        }
        *to++ = *from;
    }
    *to = '"';
    return value;
}

static void declare(struct page *page, const char *name, const char *type, const char *help)
{
    page->name = name;
    (void)fprintf(page->file, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void put(const struct page *page, const char *suffix, const char *labels, double value)
{
    (void)fprintf(page->file, labels[0] ? "%s%s{%s} %.15g\n" : "%s%s%s %.15g\n", page->name, suffix,
                  labels, value);
}

static void put_bucket(const struct page *page, const char *labels, double bound, int64_t count)
{
    (void)fprintf(page->file, "%s_bucket{%s,le=\"%g\"} %" PRId64 "\n", page->name, labels, bound,
                  count);
}

static void put_totals(const struct page *page, const char *labels, double sum, int64_t count)
{
    (void)fprintf(page->file, "%s_bucket{%s,le=\"+Inf\"} %" PRId64 "\n", page->name, labels, count);
    put(page, "_sum", labels, sum);
    put(page, "_count", labels, (double)count);
}

/* Of the ten bounds in a decade, 1, 2.5 and 5 are enough here. */
static bool is_shown(int64_t bound_us)
{
    int64_t digits = bound_us;

    while (digits % 10 == 0) {
        digits /= 10;
    }
    return bound_us >= SHORTEST_BOUND_US && (digits == 1 || digits == 25 || digits == 5);
}

static void put_durations(const struct page *page, const char *labels, const void *value)
{
    const struct histogram *histogram = value;
    int64_t count = 0;

    for (size_t i = 0; i < HISTOGRAM_BOUNDS; i++) {
        count += histogram->buckets[i];
        if (is_shown(histogram_bound_us(i))) {
            put_bucket(page, labels, (double)histogram_bound_us(i) / 1e6, count);
        }
    }
    put_totals(page, labels, (double)histogram->sum_us / 1e6, histogram->count);
}

static void put_outcomes(const struct page *page, const char *labels, const void *value)
{
    const int64_t *outcomes = value;

    for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++) {
        (void)fprintf(page->file, "%s{%s,outcome=\"%s\"} %" PRId64 "\n", page->name, labels,
                      outcome_name(outcome), outcomes[outcome]);
    }
}

static void put_batches(const struct page *page, const char *labels, const void *value)
{
    const struct counters *counters = value;
    int64_t samples = 0;
    int64_t runs = 0;

    for (size_t bound = 1, size = 1; bound <= CONFIG_MAX_BATCH; bound *= 2) {
        for (; size <= bound && size < counters->batch_limit; size++) {
            runs += counters->batches[size].runs;
            samples += counters->batches[size].runs * (int64_t)size;
        }
        put_bucket(page, labels, (double)bound, runs);
    }
    put_totals(page, labels, (double)samples, runs);
}

static void put_count(const struct page *page, const char *labels, const void *value)
{
    put(page, "", labels, (double)*(const int64_t *)value);
}

#define AT(member) offsetof(struct series, member)

static const struct model_metric {
    const char *name;
    const char *type;
    void (*put)(const struct page *, const char *labels, const void *value);
    size_t offset; /* of that value in the series */
    const char *help;
} model_metrics[] = {
    {"opd_requests_total", "counter", put_outcomes, AT(counters.outcomes),
     "Requests that reached a model, by outcome."},
    {"opd_request_duration_seconds", "histogram", put_durations, AT(counters.latency),
     "From a successful request's arrival to its answer."},
    {"opd_queue_duration_seconds", "histogram", put_durations, AT(counters.queue),
     "From a request's arrival until a worker took it."},
    {"opd_compute_duration_seconds", "histogram", put_durations, AT(counters.compute),
     "A run's time in its worker."},
    {"opd_batch_size", "histogram", put_batches, AT(counters), "Samples in a run."},
    {"opd_samples_total", "counter", put_count, AT(counters.samples), "Samples computed."},
    {"opd_conversions_total", "counter", put_count, AT(counters.conversions),
     "Layout conversions, over all requests."},
    {"opd_conversion_bytes_total", "counter", put_count, AT(counters.conversion_bytes),
     "Bytes that layout conversions moved."},
    {"opd_queue_depth", "gauge", put_count, AT(queued), "Requests that wait."},
    {"opd_model_ready", "gauge", put_count, AT(ready), "Whether the version is ready."},
    {"opd_model_resident", "gauge", put_count, AT(resident), "Whether a worker has the version."},
    {"opd_model_bytes", "gauge", put_count, AT(bytes), "What it takes in the local workers."},
    {"opd_model_loads_total", "counter", put_count, AT(counters.loads),
     "Times that a worker has loaded the version."},
    {"opd_model_evictions_total", "counter", put_count, AT(counters.evictions),
     "Times that the version went idle to make room."},
    {"opd_model_load_failures_total", "counter", put_count, AT(counters.failed_loads),
     "Loads of the version that failed, also while its old files went on serving."},
};

/* While a version is replaced, two loads of it share its counters. */
static void describe(struct series *series, const struct models *models,
                     const struct model_counters *item)
{
    series->counters = item->counters;
    series->queued = 0;
    series->ready = false;
    series->resident = false;
    series->bytes = 0;
    FOR_EACH_IN_TAILQ (model, &models->alive, alive_link) {
        if (model->queue.counters == &item->counters) {
            series->queued += (int64_t)model->queue.length;
            series->ready |= model->state == MODEL_READY && !model->retired;
            series->resident |= model_is_resident(model);
            series->bytes += (int64_t)model->residency.held_bytes;
        }
    }
    (void)snprintf(series->labels, sizeof series->labels, "model=%s,version=\"%" PRId64 "\"",
                   quoted(item->name).text, item->version);
}

static void put_zero(const struct page *page, const char *labels, const void *value)
{
    (void)value;
    put(page, "", labels, 0);
}

static void put_reasons(const struct page *page, const char *labels, const void *value)
{
    static const char *const reasons[] = {"REJECTED", "CANCELED", "BACKEND", "OTHER"};
    const struct counters *counters = value;
    const int64_t *outcomes = counters->outcomes;
    int64_t rejected = outcomes[OPD_OVERLOADED] + outcomes[OPD_DEADLINE_EXCEEDED];
    int64_t broken = outcomes[OPD_WORKER_CRASHED] + outcomes[OPD_INTERNAL];
    int64_t counts[] = {rejected, outcomes[OPD_CANCELLED] + outcomes[OUTCOME_ABANDONED], broken,
                        counters_failures(counters) - rejected - broken};

    for (size_t i = 0; i < COUNT_OF(reasons); i++) {
        (void)fprintf(page->file, "%s{%s,reason=\"%s\"} %" PRId64 "\n", page->name, labels,
                      reasons[i], counts[i]);
    }
}

/* Under Triton's names, for dashboards that were made for it. */
static const struct model_metric triton_metrics[] = {
    {"nv_inference_request_success", "counter", put_count, AT(counters.latency.count),
     "Requests that succeeded."},
    {"nv_inference_request_failure", "counter", put_reasons, AT(counters),
     "Requests that failed, by reason."},
    {"nv_inference_count", "counter", put_count, AT(counters.samples), "Samples computed."},
    {"nv_inference_exec_count", "counter", put_count, AT(counters.compute.count), "Runs."},
    {"nv_inference_request_duration_us", "counter", put_count, AT(counters.latency.sum_us),
     "From arrival to answer, summed over successful requests."},
    {"nv_inference_queue_duration_us", "counter", put_count, AT(counters.queue.sum_us),
     "From arrival until a worker took them, summed over requests."},
    {"nv_inference_compute_input_duration_us", "counter", put_zero, 0,
     "Zero, since gathering the inputs is part of a run."},
    {"nv_inference_compute_infer_duration_us", "counter", put_count,
     AT(counters.request_compute_us), "The time of their runs, summed over requests."},
    {"nv_inference_compute_output_duration_us", "counter", put_zero, 0,
     "Zero, since scattering the outputs is part of a run."},
    {"nv_inference_pending_request_count", "gauge", put_count, AT(queued), "Requests that wait."},
};

static void put_versions(struct page *page, const struct api *api,
                         const struct model_metric *metric)
{
    struct series series;

    declare(page, metric->name, metric->type, metric->help);
    FOR_EACH_IN_TAILQ (item, &api->scheduler->counters.items, link) {
        if (item->users > 0) {
            describe(&series, api->models, item);
            metric->put(page, series.labels, (const char *)&series + metric->offset);
        }
    }
}

static void put_triton(struct page *page, const struct api *api)
{
    for (size_t i = 0; i < COUNT_OF(triton_metrics); i++) {
        put_versions(page, api, &triton_metrics[i]);
    }
}

static void put_models(struct page *page, const struct api *api)
{
    const struct counter_table *table = &api->scheduler->counters;
    const struct series operators = {
        .counters = table->run_op,
        .queued = (int64_t)api->scheduler->operators.length,
        .labels = "model=\"\",version=\"\"",
    };
    bool has_operators =
        operators.counters.outcomes[OPD_OK] + counters_failures(&operators.counters) > 0 ||
        operators.queued > 0;

    for (size_t i = 0; i < COUNT_OF(model_metrics); i++) {
        const struct model_metric *metric = &model_metrics[i];

        put_versions(page, api, metric);
        if (has_operators && strncmp(metric->name, "opd_model_", strlen("opd_model_")) != 0) {
            metric->put(page, operators.labels, (const char *)&operators + metric->offset);
        }
    }
    declare(page, "opd_refused_requests_total", "counter",
            "Requests that were refused before they reached a model, by outcome.");
    for (int outcome = OPD_OK + 1; outcome <= OPD_INTERNAL; outcome++) {
        (void)fprintf(page->file, "%s{outcome=\"%s\"} %" PRId64 "\n", page->name,
                      outcome_name(outcome), table->unrouted.outcomes[outcome]);
    }
}

static const struct {
    const char *name;
    const char *type;
    const char *help;
} worker_metrics[] = {
    {"opd_worker_up", "gauge", "Whether the worker is ready."},
    {"opd_worker_restarts_total", "counter", "Times that the worker was started again."},
    {"opd_worker_busy_seconds_total", "counter", "The worker's time on jobs."},
};

static void put_workers(struct page *page, const struct worker_pool *pool)
{
    char labels[LONGEST_VALUE + 32];

    for (size_t i = 0; i < COUNT_OF(worker_metrics); i++) {
        declare(page, worker_metrics[i].name, worker_metrics[i].type, worker_metrics[i].help);
        FOR_EACH_WORKER (worker, pool) {
            double values[COUNT_OF(worker_metrics)] = {worker->phase == WORKER_UP,
                                                       (double)worker->restarts,
                                                       (double)worker->compute_us / 1e6};

            (void)snprintf(labels, sizeof labels, "worker=\"%u\",device=%s", worker->id,
                           quoted(worker->hello.device).text);
            put(page, "", labels, values[i]);
        }
    }
}

static void put_gauge(struct page *page, const char *name, const char *help, double value)
{
    declare(page, name, "gauge", help);
    put(page, "", "", value);
}

static void put_daemon(struct page *page, const struct api *api)
{
    put_gauge(page, "opd_connections", "Open connections, of all protocols.",
              (double)*api->connections);
    put_gauge(page, "opd_memory_bytes", "The part of the budget that requests and replies hold.",
              (double)budget_used(api->memory));
    put_gauge(page, "opd_memory_limit_bytes", "The budget for requests and replies.",
              (double)api->config->max_memory_bytes);
    put_gauge(page, "opd_model_limit_bytes", "The budget for models.",
              (double)api->config->max_model_bytes);
    put_gauge(page, "opd_uptime_seconds", "Since the daemon started.",
              (double)(clock_ns() - api->started_ns) / 1e9);
    declare(page, "opd_build_info", "gauge", "The daemon's version.");
    put(page, "", "version=\"" PACKAGE_VERSION "\"", 1);
}

opd_status metrics_write(const struct api *api, bool with_triton, char **text, size_t *size,
                         opd_error *error)
{
    struct page page = {.file = open_memstream(text, size)};

    if (page.file) {
        if (with_triton) {
            put_triton(&page, api);
        }
        put_models(&page, api);
        put_workers(&page, &api->supervisor->pool);
        put_daemon(&page, api);

        bool failed = ferror(page.file);
        if (fclose(page.file) == 0 && !failed) {
            return OPD_OK;
        }
        free(*text);
    }
    *text = NULL;
    return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
}

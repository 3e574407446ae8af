/* /metrics, in Prometheus's text format. A label's value is the name of a model in the folder, or a
 * word of the daemon's own: never anything that a client sent. */
#include <inttypes.h>

#include "daemon/base/clock.h"
#include "daemon/base/size.h"
#include "daemon/server/http/exchange.h"
#include "daemon/server/server.h"
#include "proto/text.h"

enum {
    LONGEST_VALUE = 8 * NAME_MAX + 3, /* every byte as \\xNN, in quotes */
    SHORTEST_BOUND_US = 100,
};

struct label_value {
    char text[LONGEST_VALUE];
};

/* A model's version, or run_op. */
struct subject {
    const struct counters *counters;
    size_t queued;
    bool ready;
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

static void put_durations(const struct page *page, const char *labels,
                          const struct histogram *histogram)
{
    int64_t count = 0;

    for (size_t i = 0; i < HISTOGRAM_BOUNDS; i++) {
        count += histogram->buckets[i];
        if (is_shown(histogram_bound_us(i))) {
            put_bucket(page, labels, (double)histogram_bound_us(i) / 1e6, count);
        }
    }
    put_totals(page, labels, (double)histogram->sum_us / 1e6, histogram->count);
}

static void put_outcomes(const struct page *page, const struct subject *subject)
{
    for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++) {
        (void)fprintf(page->file, "%s{%s,outcome=\"%s\"} %" PRId64 "\n", page->name,
                      subject->labels, outcome_name(outcome), subject->counters->outcomes[outcome]);
    }
}

static void put_latency(const struct page *page, const struct subject *subject)
{
    put_durations(page, subject->labels, &subject->counters->latency);
}

static void put_queue_time(const struct page *page, const struct subject *subject)
{
    put_durations(page, subject->labels, &subject->counters->queue);
}

static void put_compute_time(const struct page *page, const struct subject *subject)
{
    put_durations(page, subject->labels, &subject->counters->compute);
}

static void put_batches(const struct page *page, const struct subject *subject)
{
    const struct counters *counters = subject->counters;
    int64_t samples = 0;
    int64_t runs = 0;

    for (size_t bound = 1, size = 1; bound <= CONFIG_MAX_BATCH; bound *= 2) {
        for (; size <= bound && size < counters->batch_limit; size++) {
            runs += counters->batches[size].runs;
            samples += counters->batches[size].runs * (int64_t)size;
        }
        put_bucket(page, subject->labels, (double)bound, runs);
    }
    put_totals(page, subject->labels, (double)samples, runs);
}

static void put_samples(const struct page *page, const struct subject *subject)
{
    put(page, "", subject->labels, (double)subject->counters->samples);
}

static void put_conversions(const struct page *page, const struct subject *subject)
{
    put(page, "", subject->labels, (double)subject->counters->conversions);
}

static void put_conversion_bytes(const struct page *page, const struct subject *subject)
{
    put(page, "", subject->labels, (double)subject->counters->conversion_bytes);
}

static void put_queue_depth(const struct page *page, const struct subject *subject)
{
    put(page, "", subject->labels, (double)subject->queued);
}

static void put_ready(const struct page *page, const struct subject *subject)
{
    put(page, "", subject->labels, subject->ready);
}

static const struct model_metric {
    const char *name;
    const char *type;
    void (*put)(const struct page *, const struct subject *);
    const char *help;
} model_metrics[] = {
    {"opd_requests_total", "counter", put_outcomes, "Requests that reached a model, by outcome."},
    {"opd_request_duration_seconds", "histogram", put_latency,
     "From a successful request's arrival to its answer."},
    {"opd_queue_duration_seconds", "histogram", put_queue_time,
     "From a request's arrival until a worker took it."},
    {"opd_compute_duration_seconds", "histogram", put_compute_time, "A run's time in its worker."},
    {"opd_batch_size", "histogram", put_batches, "Samples in a run."},
    {"opd_samples_total", "counter", put_samples, "Samples computed."},
    {"opd_conversions_total", "counter", put_conversions, "Layout conversions, over all requests."},
    {"opd_conversion_bytes_total", "counter", put_conversion_bytes,
     "Bytes that layout conversions moved."},
    {"opd_queue_depth", "gauge", put_queue_depth, "Requests that wait."},
    {"opd_model_ready", "gauge", put_ready, "Whether the version is ready."},
};

/* While a version is replaced, two loads of it share its account. */
static void describe(struct subject *subject, const struct models *models,
                     const struct account *account)
{
    subject->counters = &account->counters;
    subject->queued = 0;
    subject->ready = false;
    for (const struct model *model = TAILQ_FIRST(&models->alive); model;
         model = TAILQ_NEXT(model, alive_link)) {
        if (model->lane.counters == subject->counters) {
            subject->queued += model->lane.queue.length;
            subject->ready |= model->state == MODEL_READY && !model->retired;
        }
    }
    (void)snprintf(subject->labels, sizeof subject->labels, "model=%s,version=\"%" PRId64 "\"",
                   quoted(account->name).text, account->version);
}

static void put_models(struct page *page, const struct server *server)
{
    const struct ledger *ledger = &server->models.ledger;
    const struct subject operators = {
        .counters = &ledger->run_op,
        .queued = server->operators.queue.length,
        .labels = "model=\"\",version=\"\"",
    };
    bool has_operators = counters_requests(operators.counters) > 0 || operators.queued > 0;
    struct subject subject;

    for (size_t i = 0; i < COUNT_OF(model_metrics); i++) {
        const struct model_metric *metric = &model_metrics[i];

        declare(page, metric->name, metric->type, metric->help);
        for (const struct account *account = TAILQ_FIRST(&ledger->accounts); account;
             account = TAILQ_NEXT(account, link)) {
            if (account->users > 0) {
                describe(&subject, &server->models, account);
                metric->put(page, &subject);
            }
        }
        if (has_operators && metric->put != put_ready) {
            metric->put(page, &operators);
        }
    }
    declare(page, "opd_refused_requests_total", "counter",
            "Requests that were refused before they reached a model, by outcome.");
    for (int outcome = OPD_OK + 1; outcome < OUTCOME_ABANDONED; outcome++) {
        (void)fprintf(page->file, "%s{outcome=\"%s\"} %" PRId64 "\n", page->name,
                      outcome_name(outcome), ledger->unrouted.outcomes[outcome]);
    }
}

static double is_up(const struct worker *worker)
{
    return strcmp(worker_state_name(worker), "ready") == 0;
}

static double restarts(const struct worker *worker)
{
    return (double)worker->restarts;
}

static double busy_seconds(const struct worker *worker)
{
    return (double)worker->compute_us / 1e6;
}

static const struct worker_metric {
    const char *name;
    const char *type;
    double (*value)(const struct worker *);
    const char *help;
} worker_metrics[] = {
    {"opd_worker_up", "gauge", is_up, "Whether the worker is ready."},
    {"opd_worker_restarts_total", "counter", restarts, "Times that the worker was started again."},
    {"opd_worker_busy_seconds_total", "counter", busy_seconds, "The worker's time on jobs."},
};

static void put_workers(struct page *page, const struct supervisor *supervisor)
{
    char labels[LONGEST_VALUE + 32];

    for (size_t i = 0; i < COUNT_OF(worker_metrics); i++) {
        const struct worker_metric *metric = &worker_metrics[i];

        declare(page, metric->name, metric->type, metric->help);
        for (size_t id = 0; id < supervisor->count; id++) {
            const struct worker *worker = supervisor->workers[id];

            (void)snprintf(labels, sizeof labels, "worker=\"%u\",device=%s", worker->id,
                           quoted(worker->greeting.device).text);
            put(page, "", labels, metric->value(worker));
        }
    }
}

static void put_gauge(struct page *page, const char *name, const char *help, double value)
{
    declare(page, name, "gauge", help);
    put(page, "", "", value);
}

static void put_daemon(struct page *page, const struct server *server)
{
    put_gauge(page, "opd_connections", "Open connections, native and HTTP.",
              (double)server->seats.taken);
    put_gauge(page, "opd_memory_bytes", "The part of the budget that requests and replies hold.",
              (double)(server->requests.used + server->replies.used));
    put_gauge(page, "opd_memory_limit_bytes", "The budget for requests and replies.",
              (double)server->config->max_memory_bytes);
    put_gauge(page, "opd_uptime_seconds", "Since the daemon started.",
              (double)(clock_ns() - server->started_ns) / 1e9);
    declare(page, "opd_build_info", "gauge", "The daemon's version.");
    put(page, "", "version=\"" PACKAGE_VERSION "\"", 1);
}

void serve_metrics(struct exchange *exchange)
{
    struct answer *answer = &exchange->answer;
    struct page page = {.file = open_memstream(&answer->heap, &answer->whole.iov_len)};

    if (!page.file) {
        exchange_fail_for_memory(exchange);
        return;
    }
    put_models(&page, exchange->server);
    put_workers(&page, &exchange->server->supervisor);
    put_daemon(&page, exchange->server);
    bool failed = ferror(page.file);
    if (fclose(page.file) != 0 || failed) {
        exchange_fail_for_memory(exchange);
        return;
    }
    answer->whole.iov_base = answer->heap;
    answer->type = "text/plain; version=0.0.4; charset=utf-8";
    exchange_send(exchange);
}

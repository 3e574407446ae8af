#include "client/opctl/bench_load.h"

#include "client/opctl/inputs.h"
#include "client/opctl/report.h"
#include "client/opctl/table.h"
#include "client/opctl/timing.h"
#include "client/opctl/traffic.h"

#include <math.h>

enum {
    DEFAULT_SECONDS = 5,
    MOST_SECONDS = 86400,
    MOST_RATE = 10000000,
    MOST_CONCURRENCY = 65536,
    MOST_CONNECTIONS = 4096,
    OPEN_LOOP_CONNECTIONS = 8,
    MOST_DEFAULT_CONNECTIONS = 256,
};

bool bench_wants_load(const struct options *options)
{
    bool closed = option_is_set(options, OPTION_CONCURRENCY);
    bool open = option_is_set(options, OPTION_RATE);

    if (closed && open) {
        fail_usage("--concurrency waits for replies and --rate does not; give one of them");
    }
    if ((closed || open) && option_is_set(options, OPTION_COMPARE_FORMATS)) {
        fail_usage("--compare-formats sends one request at a time; under load, name a --format");
    }
    if (!closed && !open &&
        (option_is_set(options, OPTION_DURATION) || option_is_set(options, OPTION_CONNECTIONS))) {
        fail_usage("--duration and --connections need --concurrency or --rate");
    }
    return closed || open;
}

static struct traffic read_traffic(const struct options *options)
{
    int64_t concurrency = option_int(options, OPTION_CONCURRENCY, 0, 1, MOST_CONCURRENCY);
    int64_t runs = option_int(options, OPTION_RUNS, 0, 1, MOST_RUNS);
    int64_t usual = concurrency < MOST_DEFAULT_CONNECTIONS ? concurrency : MOST_DEFAULT_CONNECTIONS;

    return (struct traffic){
        .concurrency = (size_t)concurrency,
        .rate = option_positive(options, OPTION_RATE, 0, MOST_RATE),
        .connections =
            (size_t)option_int(options, OPTION_CONNECTIONS,
                               concurrency ? usual : OPEN_LOOP_CONNECTIONS, 1, MOST_CONNECTIONS),
        .seconds = option_positive(options, OPTION_DURATION, runs ? MOST_SECONDS : DEFAULT_SECONDS,
                                   MOST_SECONDS),
        .requests = runs ? (size_t)runs : SIZE_MAX,
    };
}

static json_t *outcome_json(const struct outcome *outcome)
{
    static const struct {
        const char *key;
        double share;
    } marks[] = {
        {"p50_us", 0.5}, {"p90_us", 0.9}, {"p99_us", 0.99}, {"p999_us", 0.999}, {"max_us", 1}};
    json_t *json = json_pack("{s:I}", "count", (json_int_t)outcome->count);

    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        json_object_set_new(
            json, marks[i].key,
            json_real(quantile(outcome->latencies_us, outcome->count, marks[i].share)));
    }
    if (outcome->message) {
        json_object_set_new(json, "message", json_from_text(outcome->message));
    }
    return json;
}

static json_t *summarise(const struct traffic *traffic, const struct tally *tally)
{
    json_t *outcomes = json_object();
    json_t *batches = json_array();
    double successes = (double)tally->outcomes[OPD_OK].count;

    for (size_t status = 0; status < COUNT_OF(tally->outcomes); status++) {
        if (tally->outcomes[status].count > 0) {
            json_object_set_new(outcomes, opd_status_name((opd_status)status),
                                outcome_json(&tally->outcomes[status]));
        }
    }
    for (size_t batch = 0; batch < tally->batch_limit; batch++) {
        if (tally->batches[batch] > 0) {
            json_array_append_new(batches,
                                  json_pack("{s:I, s:I}", "batch", (json_int_t)batch, "requests",
                                            (json_int_t)tally->batches[batch]));
        }
    }
    return must_have(json_pack(
        "{s:o, s:o, s:I, s:f, s:I, s:I, s:f, s:o, s:o}", "concurrency",
        traffic->concurrency ? json_integer((json_int_t)traffic->concurrency) : json_null(), "rate",
        traffic->concurrency ? json_null() : json_real(traffic->rate), "connections",
        (json_int_t)traffic->connections, "seconds", tally->seconds, "sent",
        (json_int_t)tally->sent, "unsent", (json_int_t)tally->unsent, "throughput",
        tally->seconds > 0 ? successes / tally->seconds : 0, "outcomes", outcomes, "batches",
        batches));
}

static void print_outcomes(json_t *outcomes)
{
    struct table table = TABLE("OUTCOME", ">REQUESTS", ">P50", ">P90", ">P99", ">P99.9", ">MAX");
    const char *code;
    json_t *outcome;

    json_object_foreach (outcomes, code, outcome) {
        TABLE_ROW(
            &table, code, field_text(outcome, "count"), time_text(field_double(outcome, "p50_us")),
            time_text(field_double(outcome, "p90_us")), time_text(field_double(outcome, "p99_us")),
            time_text(field_double(outcome, "p999_us")),
            time_text(field_double(outcome, "max_us")));
    }
    table_print(&table);
    json_object_foreach (outcomes, code, outcome) {
        if (json_object_get(outcome, "message")) {
            say("%s: %s", code, field_text(outcome, "message"));
        }
    }
}

/* In the groups 1, 2, 3-4, 5-8 and so on. */
static void print_batches(const struct tally *tally)
{
    struct table table = TABLE(">BATCH", ">REQUESTS", ">SHARE");

    for (size_t first = 0, last = 0; first < tally->batch_limit; first = last + 1) {
        size_t count = 0;

        last = first < 2 ? first : 2 * (first - 1);
        for (size_t batch = first; batch <= last && batch < tally->batch_limit; batch++) {
            count += tally->batches[batch];
        }
        if (count > 0) {
            TABLE_ROW(&table,
                      first == last ? scratch_text("%zu", first)
                                    : scratch_text("%zu-%zu", first, last),
                      scratch_text("%zu", count),
                      scratch_text("%.1f%%",
                                   100.0 * (double)count / (double)tally->outcomes[OPD_OK].count));
        }
    }
    if (table_has_rows(&table)) {
        say_gap();
    }
    table_print(&table);
}

static void print_load(const struct traffic *traffic, const struct tally *tally, const json_t *load)
{
    const char *pace = traffic->concurrency ? scratch_text("%zu at a time", traffic->concurrency)
                                            : scratch_text("%g a second", traffic->rate);

    say("%s in %.2f s, %s on %s", count_text((int64_t)tally->sent, "request"), tally->seconds, pace,
        count_text((int64_t)traffic->connections, "connection"));
    if (tally->unsent > 0) {
        say("%zu more were due, but could not be sent in time", tally->unsent);
    }
    say("Throughput: %.1f successes a second", field_double(load, "throughput"));
    say_gap();
    print_outcomes(json_object_get(load, "outcomes"));
    print_batches(tally);
}

void bench_load(struct session *session)
{
    struct traffic traffic = read_traffic(session->options);
    struct inputs inputs = inputs_for_model(session, MISSING_IS_RANDOM);
    opd_request *request = inputs_request(&inputs, session, "infer");

    for (size_t i = 0; i < inputs.names.count; i++) {
        traffic.request_bytes += opd_tensor_bytes(&inputs.items[i].tensor);
    }
    warm_up(session, request);
    struct tally tally = traffic_run(&traffic, session, request);
    opd_request_free(request);

    json_auto_t *result = report_new();
    json_t *load = summarise(&traffic, &tally);
    json_object_set_new(result, "inputs", inputs_json(&inputs));
    json_object_set_new(result, "load", load);
    inputs_print(&inputs);
    print_load(&traffic, &tally, load);
    tally_fini(&tally);
    report_json(result);
}

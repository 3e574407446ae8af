#include "client/opctl/commands/bench_load.h"

#include "client/opctl/io/inputs.h"
#include "client/opctl/io/load_generator.h"
#include "client/opctl/output/model_info.h"
#include "client/opctl/output/table.h"
#include "client/opctl/util/report.h"
#include "client/opctl/util/timing.h"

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

static struct load_pattern read_pattern(const struct options *options)
{
    int64_t concurrency = option_int(options, OPTION_CONCURRENCY, 0, 1, MOST_CONCURRENCY);
    int64_t runs = option_int(options, OPTION_RUNS, 0, 1, MOST_RUNS);
    int64_t usual = concurrency < MOST_DEFAULT_CONNECTIONS ? concurrency : MOST_DEFAULT_CONNECTIONS;

    return (struct load_pattern){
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

static json_t *summarise(const struct load_pattern *pattern, const struct load_results *results)
{
    json_t *outcomes = json_object();
    json_t *batches = json_array();
    double successes = (double)results->outcomes[OPD_OK].count;

    for (size_t status = 0; status < COUNT_OF(results->outcomes); status++) {
        if (results->outcomes[status].count > 0) {
            json_object_set_new(outcomes, opd_status_name((opd_status)status),
                                outcome_json(&results->outcomes[status]));
        }
    }
    for (size_t batch = 0; batch < results->batch_limit; batch++) {
        if (results->batches[batch] > 0) {
            json_array_append_new(batches,
                                  json_pack("{s:I, s:I}", "batch", (json_int_t)batch, "requests",
                                            (json_int_t)results->batches[batch]));
        }
    }
    return must_have(json_pack(
        "{s:o, s:o, s:I, s:f, s:I, s:I, s:f, s:o, s:o}", "concurrency",
        pattern->concurrency ? json_integer((json_int_t)pattern->concurrency) : json_null(), "rate",
        pattern->concurrency ? json_null() : json_real(pattern->rate), "connections",
        (json_int_t)pattern->connections, "seconds", results->seconds, "sent",
        (json_int_t)results->sent, "unsent", (json_int_t)results->unsent, "throughput",
        results->seconds > 0 ? successes / results->seconds : 0, "outcomes", outcomes, "batches",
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
static void print_batches(const struct load_results *results)
{
    struct table table = TABLE(">BATCH", ">REQUESTS", ">SHARE");

    for (size_t first = 0, last = 0; first < results->batch_limit; first = last + 1) {
        size_t count = 0;

        last = first < 2 ? first : 2 * (first - 1);
        for (size_t batch = first; batch <= last && batch < results->batch_limit; batch++) {
            count += results->batches[batch];
        }
        if (count > 0) {
            TABLE_ROW(&table,
                      first == last ? arena_text("%zu", first) : arena_text("%zu-%zu", first, last),
                      arena_text("%zu", count),
                      arena_text("%.1f%%",
                                 100.0 * (double)count / (double)results->outcomes[OPD_OK].count));
        }
    }
    table.gap_before = true;
    table_print(&table);
}

static void print_load(const struct load_pattern *pattern, const struct load_results *results,
                       const json_t *load)
{
    const char *pace = pattern->concurrency ? arena_text("%zu at a time", pattern->concurrency)
                                            : arena_text("%g a second", pattern->rate);

    say("%s in %.2f s, %s on %s", count_text((int64_t)results->sent, "request"), results->seconds,
        pace, count_text((int64_t)pattern->connections, "connection"));
    if (results->unsent > 0) {
        say("%zu more were due, but could not be sent in time", results->unsent);
    }
    say("Throughput: %.1f successes a second", field_double(load, "throughput"));
    say_gap();
    print_outcomes(json_object_get(load, "outcomes"));
    print_batches(results);
}

void bench_load(struct cli *cli)
{
    struct load_pattern pattern = read_pattern(cli->options);
    struct opctl_inputs inputs = inputs_for_model(cli, MISSING_IS_RANDOM);
    opd_request *request = inputs_request(&inputs, cli, "infer");

    for (size_t i = 0; i < inputs.names.count; i++) {
        const struct opctl_input *input = &inputs.items[i];

        pattern.request_bytes +=
            input->image ? input->image_size : opd_tensor_bytes(&input->tensor);
    }
    warm_up(cli, request);
    struct load_results results = load_generator_run(&pattern, cli, request);
    opd_request_free(request);

    json_auto_t *result = report_new();
    json_t *load = summarise(&pattern, &results);
    json_object_set_new(result, "inputs", inputs_json(&inputs));
    json_object_set_new(result, "load", load);
    inputs_print(&inputs);
    print_load(&pattern, &results, load);
    load_results_fini(&results);
    report_json(result);
}

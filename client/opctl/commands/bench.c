/* bench: the latency of requests that are sent one at a time. */
#include "client/opctl/commands/commands.h"

#include "client/opctl/commands/bench_load.h"
#include "client/opctl/io/inputs.h"
#include "client/opctl/output/model_info.h"
#include "client/opctl/output/table.h"
#include "client/opctl/util/report.h"
#include "client/opctl/util/timing.h"

#include <math.h>

enum {
    MOST_CASES = 3, /* the formats of one rank */
    LEAST_DEFAULT_RUNS = 10,
    MOST_DEFAULT_RUNS = 10000,
    DEFAULT_US_PER_CASE = 2000000,
};

struct bench_case {
    const char *format;
    opd_request *request;
    double *latencies;
    double *compute_times;
    int64_t conversions;
};

struct bench {
    struct bench_case cases[MOST_CASES];
    size_t count;
    size_t runs;
};

/* The biggest input stands for all. */
static const struct opctl_input *main_input(const struct opctl_inputs *inputs)
{
    static const struct opctl_input none = {.tensor.dtype = OPD_FLOAT32};
    const struct opctl_input *biggest = &none;

    for (size_t i = 0; i < inputs->names.count; i++) {
        if (opd_tensor_bytes(&inputs->items[i].tensor) >= opd_tensor_bytes(&biggest->tensor)) {
            biggest = &inputs->items[i];
        }
    }
    return biggest;
}

static void add_case(struct bench *bench, const struct cli *cli, const struct opctl_inputs *inputs)
{
    bench->cases[bench->count++] = (struct bench_case){
        .format = input_format_name(main_input(inputs)),
        .request = inputs_request(inputs, cli, "infer"),
    };
}

static void add_each_format(struct bench *bench, const struct cli *cli,
                            const struct opctl_inputs *inputs)
{
    int rank = main_input(inputs)->tensor.rank;
    opd_format formats[] = {OPD_CONTIGUOUS, opd_format_channels_last(rank), OPD_COLUMN_MAJOR};

    if (main_input(inputs)->image) {
        fail_usage("--compare-formats is for tensors; the daemon lays out an image itself");
    }
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        if (opd_format_fits(formats[i], rank)) {
            struct opctl_inputs converted = inputs_in_format(inputs, formats[i]);

            add_case(bench, cli, &converted);
        }
    }
}

static void run_once(struct cli *cli, struct bench_case *item, size_t run)
{
    double start = now_us();
    opd_reply *reply = daemon_call(cli, item->request);

    item->latencies[run] = now_us() - start;
    item->compute_times[run] = opd_item_double(reply_info(reply, "compute_us"), 0);
    item->conversions = opd_item_int(reply_info(reply, "conversions"), 0);
    opd_reply_free(reply);
}

/* The cases take turns, so that a change in the machine's load falls on all alike. */
static void measure(struct bench *bench, struct cli *cli, size_t fixed_runs)
{
    size_t most = fixed_runs ? fixed_runs : MOST_DEFAULT_RUNS;
    size_t least = fixed_runs ? fixed_runs : LEAST_DEFAULT_RUNS;

    for (size_t i = 0; i < bench->count; i++) {
        bench->cases[i].latencies = arena_array(most, sizeof(double));
        bench->cases[i].compute_times = arena_array(most, sizeof(double));
        warm_up(cli, bench->cases[i].request);
    }
    double end = now_us() + (double)bench->count * DEFAULT_US_PER_CASE;
    for (; bench->runs < least || (bench->runs < most && now_us() < end); bench->runs++) {
        for (size_t i = 0; i < bench->count; i++) {
            run_once(cli, &bench->cases[i], bench->runs);
        }
    }
}

static json_t *summarise(const struct bench_case *item, size_t runs)
{
    double sum = 0;

    for (size_t run = 0; run < runs; run++) {
        sum += item->latencies[run];
    }
    return json_pack("{s:s, s:I, s:I, s:f, s:f, s:f, s:f, s:f, s:f}", "format", item->format,
                     "conversions", (json_int_t)item->conversions, "runs", (json_int_t)runs,
                     "min_us", quantile(item->latencies, runs, 0), "p50_us",
                     quantile(item->latencies, runs, 0.5), "p90_us",
                     quantile(item->latencies, runs, 0.9), "p99_us",
                     quantile(item->latencies, runs, 0.99), "mean_us", sum / (double)runs,
                     "compute_p50_us", quantile(item->compute_times, runs, 0.5));
}

static void print_results(const json_t *results)
{
    struct table table = TABLE("FORMAT", ">CONVERSIONS", ">RUNS", ">MIN", ">P50", ">P90", ">P99",
                               ">COMPUTE P50", ">VS BEST");
    double best = INFINITY;

    FOR_EACH_JSON (result, index, results) {
        best = fmin(best, field_double(result, "p50_us"));
    }
    FOR_EACH_JSON (result, index, results) {
        double median = field_double(result, "p50_us");

        TABLE_ROW(&table, field_text(result, "format"), field_text(result, "conversions"),
                  field_text(result, "runs"), time_text(field_double(result, "min_us")),
                  time_text(median), time_text(field_double(result, "p90_us")),
                  time_text(field_double(result, "p99_us")),
                  time_text(field_double(result, "compute_p50_us")),
                  json_array_size(results) > 1 ? arena_text("%.2fx", median / best) : "");
    }
    table_print(&table);
}

static void bench_latency(struct cli *cli)
{
    const struct options *options = cli->options;
    int64_t runs = option_int(options, OPTION_RUNS, 0, 1, MOST_RUNS);
    bool compare = option_is_set(options, OPTION_COMPARE_FORMATS);
    struct bench bench = {0};

    if (compare && option_is_set(options, OPTION_FORMAT)) {
        fail_usage("--compare-formats tries every format; leave out --format");
    }
    struct opctl_inputs inputs = inputs_for_model(cli, MISSING_IS_RANDOM);
    (compare ? add_each_format : add_case)(&bench, cli, &inputs);
    measure(&bench, cli, (size_t)runs);

    json_auto_t *result = report_new();
    json_t *results = json_array();
    for (size_t i = 0; i < bench.count; i++) {
        json_array_append_new(results, summarise(&bench.cases[i], bench.runs));
        opd_request_free(bench.cases[i].request);
    }
    json_object_set_new(result, "inputs", inputs_json(&inputs));
    json_object_set_new(result, "results", results);
    inputs_print(&inputs);
    print_results(results);
    report_json(result);
}

void command_bench(struct cli *cli)
{
    (bench_wants_load(cli->options) ? bench_load : bench_latency)(cli);
}

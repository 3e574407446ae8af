/* compare. A case is what one request carries. It goes to each twin in turn, so that both meet the
 * same load on the machine. */
#include "client/opctl/commands.h"

#include "client/opctl/assign.h"
#include "client/opctl/difference.h"
#include "client/opctl/inputs.h"
#include "client/opctl/photos.h"
#include "client/opctl/progress.h"
#include "client/opctl/report.h"
#include "client/opctl/table.h"
#include "client/opctl/timing.h"
#include "client/opctl/twins.h"

#include <opd/tensor.h>
#include <stdlib.h>
#include <string.h>

enum {
    LEAST_TIMINGS = 20,
    MOST_CHANGES_SHOWN = 10,
};

struct comparison {
    struct twins twins;
    const char *precision;
    json_t *model;
    size_t most_bytes;
    struct difference *differences; /* by the model's outputs, like `changes` */
    json_t *changes;
    bool rounded;      /* some run used the precision */
    const char *cause; /* if none did */
    size_t runs;       /* of each case */
    size_t timings;
    double *times[TWIN_COUNT];
    double *ratios;
};

static const char *read_precision(const struct options *options)
{
    const char *text = option_text(options, OPTION_PRECISION);
    opd_dtype dtype = text ? opd_dtype_from_name(text) : OPD_BFLOAT16;

    if (dtype != OPD_BFLOAT16 && dtype != OPD_FLOAT16) {
        fail_usage("--precision is \"%s\"; expected bfloat16 or float16", text);
    }
    return opd_dtype_name(dtype);
}

static bool is_tensor_file(const char *word)
{
    const char *dot = strrchr(word, '.');

    return strcmp(word, "-") == 0 || (dot && strcasecmp(dot, ".npy") == 0);
}

static opd_request *tensor_request(struct comparison *comparison, struct words files)
{
    struct session *wide = &comparison->twins.sessions[TWIN_WIDE];

    wide->operands = files;
    struct inputs inputs = inputs_for_model(wide, MISSING_FAILS);
    return inputs_request(&inputs, wide, "infer");
}

static opd_request *image_request(struct comparison *comparison, const char *file)
{
    struct session *wide = &comparison->twins.sessions[TWIN_WIDE];
    const json_t *input = json_array_get(json_object_get(comparison->model, "inputs"), 0);
    char *bytes;
    size_t size;
    opd_error error;

    if (!json_is_object(json_object_get(input, "preprocess"))) {
        fail(OPD_INVALID_ARGUMENT,
             "%s: model \"%s\" takes .npy files and no images; an [input] section in %s.ini says "
             "how to make its input from an image",
             file, wide->subject, wide->subject);
    }
    fail_unless_ok(photo_read(file, comparison->most_bytes, &bytes, &size, &error), &error, file);
    opd_request *request = session_model_request(wide, "infer");
    session_add_run_options(wide, request);
    opd_request_add_image(request, field_text(input, "name"), scratch_adopt(bytes), size, NULL, 0);
    return request;
}

static opd_reply *ask(struct session *session, const opd_request *request, const char *file)
{
    opd_reply *reply;
    opd_error error;
    opd_status status = opd_client_call(session->client, request, &reply, &error);

    if (status == OPD_INVALID_ARGUMENT && session->advice) {
        fail(status, "%s: %s; %s", file, error.message, session->advice);
    }
    fail_unless_ok(status, &error, file);
    return reply;
}

static const opd_item *info_of(const opd_reply *reply, const char *key)
{
    return opd_item_find(opd_item_find(opd_reply_root(reply), "info"), key);
}

static void compare_outputs(struct comparison *comparison, opd_reply *const replies[TWIN_COUNT],
                            const char *file)
{
    json_t *output;
    size_t index;

    json_array_foreach (json_object_get(comparison->model, "outputs"), index, output) {
        const char *name = json_string_value(json_object_get(output, "name"));
        const opd_tensor *wide = opd_reply_find_output(replies[TWIN_WIDE], name);
        const opd_tensor *narrow = opd_reply_find_output(replies[TWIN_NARROW], name);

        if (wide && narrow) {
            difference_add(&comparison->differences[index], wide, narrow, file,
                           json_array_get(comparison->changes, index));
        }
    }
    comparison->rounded |= strcmp(opd_item_string(info_of(replies[TWIN_NARROW], "precision"), ""),
                                  comparison->precision) == 0;
}

static void run_case(struct comparison *comparison, const opd_request *request, const char *file)
{
    for (size_t run = 0; run < comparison->runs; run++) {
        size_t at = comparison->timings++;
        opd_reply *replies[TWIN_COUNT];

        for (int twin = 0; twin < TWIN_COUNT; twin++) {
            replies[twin] = ask(&comparison->twins.sessions[twin], request, file);
            comparison->times[twin][at] = opd_item_double(info_of(replies[twin], "compute_us"), 0);
        }
        comparison->ratios[at] =
            (comparison->times[TWIN_WIDE][at] + 1) / (comparison->times[TWIN_NARROW][at] + 1);
        if (run == 0) {
            compare_outputs(comparison, replies, file);
        }
        opd_reply_free(replies[TWIN_WIDE]);
        opd_reply_free(replies[TWIN_NARROW]);
    }
}

static void study_model(struct comparison *comparison)
{
    struct session *wide = &comparison->twins.sessions[TWIN_WIDE];
    json_auto_t *daemon = session_ask(wide, opd_request_new("describe"));
    json_t *output;
    size_t index;

    comparison->most_bytes =
        (size_t)field_int(json_object_get(daemon, "limits"), "max_message_bytes");
    comparison->model = session_ask(wide, session_model_request(wide, "describe"));
    const json_t *outputs = json_object_get(comparison->model, "outputs");
    comparison->differences = scratch_array(json_array_size(outputs), sizeof(struct difference));
    comparison->changes = json_array();
    json_array_foreach (outputs, index, output) {
        const char *last = field_text(output, "postprocess");

        comparison->differences[index].probabilities =
            strcmp(last, "softmax") == 0 || strcmp(last, "sigmoid") == 0;
        json_array_append_new(comparison->changes, json_array());
    }
}

/* With one input, each file is a case. With more, the files together are one. */
static size_t run_cases(struct comparison *comparison, const struct options *options,
                        struct words files)
{
    bool apart = json_array_size(json_object_get(comparison->model, "inputs")) == 1;
    size_t count = apart ? files.count : 1;
    struct progress progress = progress_start(count);

    comparison->runs = (size_t)option_int(
        options, OPTION_RUNS, (int64_t)((LEAST_TIMINGS + count - 1) / count), 1, MOST_RUNS);
    comparison->times[TWIN_WIDE] = scratch_array(count * comparison->runs, sizeof(double));
    comparison->times[TWIN_NARROW] = scratch_array(count * comparison->runs, sizeof(double));
    comparison->ratios = scratch_array(count * comparison->runs, sizeof(double));
    for (size_t i = 0; i < count; i++) {
        const struct block *mark = scratch_mark();
        const char *file = files.items[i];
        opd_request *request = !apart ? tensor_request(comparison, files)
                               : is_tensor_file(file)
                                   ? tensor_request(comparison, (struct words){1, &file})
                                   : image_request(comparison, file);

        run_case(comparison, request, file);
        opd_request_free(request);
        comparison->twins.sessions[TWIN_WIDE].advice = NULL;
        scratch_release(mark);
        progress_show(&progress, i + 1);
    }
    progress_clear(&progress);
    return count;
}

static const char *why_not_rounded(struct comparison *comparison)
{
    json_auto_t *stats =
        session_ask(&comparison->twins.sessions[TWIN_NARROW], opd_request_new("stats"));
    bool is_bfloat16 = strcmp(comparison->precision, "bfloat16") == 0;
    json_t *worker;
    size_t index;

    json_array_foreach (json_object_get(stats, "workers"), index, worker) {
        if (strcmp(field_text(worker, "device"), "cpu") != 0 ||
            (is_bfloat16 && strstr(field_text(worker, "cpu_features"), "avx512_bf16"))) {
            return scratch_text("No kernel here gains from %s on these layers",
                                comparison->precision);
        }
    }
    return is_bfloat16 ? "This CPU lacks AVX512-BF16, which bfloat16 needs"
                       : "Only a GPU has kernels for float16";
}

static json_t *make_report(struct comparison *comparison, size_t cases, size_t passed_over)
{
    json_t *report = report_new();
    json_t *outputs = json_array();
    size_t count = comparison->timings;
    json_t *port;
    size_t index;

    json_array_foreach (json_object_get(comparison->model, "outputs"), index, port) {
        const struct difference *difference = &comparison->differences[index];

        if (difference->elements > 0 || difference->other_shapes > 0) {
            json_t *output = json_pack("{s:O}", "name", json_object_get(port, "name"));

            json_object_update_new(output, difference_json(difference));
            json_object_set(output, "changes", json_array_get(comparison->changes, index));
            json_array_append_new(outputs, output);
        }
    }
    json_object_update_new(
        report, json_pack("{s:s, s:I, s:I, s:I, s:f, s:f, s:o, s:o}", "precision",
                          comparison->rounded ? comparison->precision : "float32", "cases",
                          (json_int_t)cases, "passed_over", (json_int_t)passed_over, "runs",
                          (json_int_t)count, "float32_compute_us",
                          quantile(comparison->times[TWIN_WIDE], count, 0.5), "compute_us",
                          quantile(comparison->times[TWIN_NARROW], count, 0.5), "speedup",
                          comparison->rounded ? json_real(quantile(comparison->ratios, count, 0.5))
                                              : json_null(),
                          "outputs", outputs));
    return report;
}

static const char *agreement_text(const json_t *output, const char *key)
{
    const json_t *agreement = json_object_get(output, key);

    return json_is_object(agreement) ? scratch_text("%s of %s", field_text(agreement, "same"),
                                                    field_text(agreement, "samples"))
                                     : "";
}

static const char *share_text(const json_t *output, const char *key)
{
    return json_is_number(json_object_get(output, key))
               ? scratch_text("%.2f%%", 100 * field_double(output, key))
               : "-";
}

static const char *count_if_any(const json_t *output, const char *key)
{
    return field_int(output, key) > 0 ? field_text(output, key) : "";
}

static void print_changes(const json_t *output, const char *precision)
{
    struct table table = TABLE("FILE", ">SAMPLE", ">FLOAT32 CLASS", ">ITS SCORE", ">NEW CLASS");
    const json_t *changes = json_object_get(output, "changes");
    size_t count = json_array_size(changes);

    for (size_t i = 0; i < count && i < MOST_CHANGES_SHOWN; i++) {
        const json_t *change = json_array_get(changes, i);

        TABLE_ROW(&table, field_text(change, "file"), field_text(change, "sample"),
                  field_text(change, "float32_class"),
                  scratch_text("%.4f", field_double(change, "float32_score")),
                  field_text(change, "class"));
    }
    if (count > 0) {
        say("In %s, the top class of %s changes for %s%s:", precision, field_text(output, "name"),
            count_text((int64_t)count, "sample"),
            count > MOST_CHANGES_SHOWN ? "; --json lists them all" : "");
    }
    table_print(&table);
    if (count > 0) {
        say_gap();
    }
}

static void print_report(const json_t *report, const struct comparison *comparison)
{
    struct table table = TABLE("OUTPUT", ">MAX ERROR", ">OF LARGEST", ">RMS", ">SAME TOP CLASS",
                               ">WHERE OVER 0.5", ">NOT FINITE", ">OTHER SHAPES");
    json_t *output;
    size_t index;

    json_array_foreach (json_object_get(report, "outputs"), index, output) {
        TABLE_ROW(&table, field_text(output, "name"),
                  scratch_text("%.3g", field_double(output, "max_error")),
                  share_text(output, "max_relative_error"),
                  share_text(output, "rms_relative_error"), agreement_text(output, "top_class"),
                  agreement_text(output, "confident_top_class"), count_if_any(output, "not_finite"),
                  count_if_any(output, "other_shapes"));
    }
    table_print(&table);
    say_gap();
    json_array_foreach (json_object_get(report, "outputs"), index, output) {
        print_changes(output, comparison->precision);
    }
    if (field_int(report, "passed_over") > 0) {
        say("Passed over %s in folders, not named .jpg or .png.",
            count_text(field_int(report, "passed_over"), "file"));
    }
    if (!comparison->rounded) {
        say("%s, so the model runs in float32, in %s.", comparison->cause,
            time_text(field_double(report, "compute_us")));
        return;
    }
    say("%s takes %s and float32 %s: a speed-up of %.2f, over %s of %s.", comparison->precision,
        time_text(field_double(report, "compute_us")),
        time_text(field_double(report, "float32_compute_us")), field_double(report, "speedup"),
        count_text(field_int(report, "runs"), "run"),
        count_text(field_int(report, "cases"), "case"));
}

void command_compare(struct session *session)
{
    struct comparison comparison = {.precision = read_precision(session->options)};
    struct photos files = photos_find(&session->operands);

    if (files.paths.count == 0) {
        fail(OPD_NOT_FOUND, "found no .jpg or .png file in %s", words_text(&session->operands));
    }
    comparison.twins = twins_start(session, (const char *[]){"float32", comparison.precision});
    study_model(&comparison);
    size_t cases = run_cases(&comparison, session->options, files.paths);
    comparison.cause = comparison.rounded ? NULL : why_not_rounded(&comparison);
    twins_stop(&comparison.twins);

    json_auto_t *report = make_report(&comparison, cases, files.passed_over);
    print_report(report, &comparison);
    report_json(report);
    json_decref(comparison.changes);
    json_decref(comparison.model);
}

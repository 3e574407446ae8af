#include "client/opctl/commands/comparison.h"

#include "client/opctl/io/image_files.h"
#include "client/opctl/io/inputs.h"
#include "client/opctl/output/progress.h"
#include "client/opctl/output/table.h"
#include "client/opctl/util/report.h"
#include "client/opctl/util/timing.h"

#include <opd/tensor.h>
#include <string.h>

enum {
    LEAST_TIMINGS = 20,
    MOST_CHANGES_SHOWN = 10,
};

static bool is_tensor_file(const char *word)
{
    const char *dot = strrchr(word, '.');

    return strcmp(word, "-") == 0 || (dot && strcasecmp(dot, ".npy") == 0);
}

static opd_request *tensor_request(struct comparison *comparison, struct words files)
{
    struct cli *full = &comparison->daemons.clis[SIDE_FLOAT32];

    full->operands = files;
    struct opctl_inputs inputs = inputs_for_model(full, MISSING_FAILS);
    return inputs_request(&inputs, full, "infer");
}

static opd_request *image_request(struct comparison *comparison, const char *file)
{
    struct cli *full = &comparison->daemons.clis[SIDE_FLOAT32];
    const json_t *input = json_array_get(json_object_get(comparison->model, "inputs"), 0);
    char *bytes;
    size_t size;
    opd_error error;

    if (!comparison->detects && !json_is_object(json_object_get(input, "preprocess"))) {
        fail(OPD_INVALID_ARGUMENT,
             "%s: model \"%s\" takes .npy files and no images; an [input] section in %s.ini says "
             "how to make its input from an image",
             file, full->subject, full->subject);
    }
    fail_unless_ok(image_file_read(file, comparison->most_bytes, &bytes, &size, &error), &error,
                   file);
    opd_request *request = model_request(full, comparison->detects ? "detect" : "infer");
    if (comparison->detects) {
        opd_request_add_double(request, "min_score", comparison->boxes.min_score / 2);
    } else {
        add_run_options(full, request);
    }
    opd_request_add_image(request, comparison->detects ? NULL : field_text(input, "name"),
                          arena_adopt(bytes), size, NULL, 0);
    return request;
}

static opd_reply *ask(struct cli *cli, const opd_request *request, const char *file)
{
    opd_reply *reply;
    opd_error error;
    opd_status status = opd_client_call(cli->client, request, &reply, &error);

    if (status == OPD_INVALID_ARGUMENT && cli->hint) {
        fail(status, "%s: %s; %s", file, error.message, cli->hint);
    }
    fail_unless_ok(status, &error, file);
    return reply;
}

static void compare_outputs(struct comparison *comparison, opd_reply *const replies[SIDE_COUNT],
                            const char *file)
{
    FOR_EACH_JSON (output, index, json_object_get(comparison->model, "outputs")) {
        const char *name = json_string_value(json_object_get(output, "name"));
        const opd_tensor *full = opd_reply_find_output(replies[SIDE_FLOAT32], name);
        const opd_tensor *reduced = opd_reply_find_output(replies[SIDE_REDUCED], name);

        if (full && reduced) {
            difference_add(&comparison->differences[index], full, reduced, file,
                           json_array_get(comparison->changes, index));
        }
    }
    if (comparison->detects) {
        box_agreement_add(&comparison->boxes, replies[SIDE_FLOAT32], replies[SIDE_REDUCED]);
    }
    comparison->rounded |=
        strcmp(opd_item_string(reply_info(replies[SIDE_REDUCED], "precision"), ""),
               comparison->precision) == 0;
}

static void run_case(struct comparison *comparison, const opd_request *request, const char *file)
{
    for (size_t run = 0; run < comparison->runs; run++) {
        size_t at = comparison->timings++;
        opd_reply *replies[SIDE_COUNT];

        for (int side = 0; side < SIDE_COUNT; side++) {
            replies[side] = ask(&comparison->daemons.clis[side], request, file);
            comparison->times[side][at] =
                opd_item_double(reply_info(replies[side], "compute_us"), 0);
        }
        comparison->ratios[at] =
            (comparison->times[SIDE_FLOAT32][at] + 1) / (comparison->times[SIDE_REDUCED][at] + 1);
        if (run == 0) {
            compare_outputs(comparison, replies, file);
        }
        opd_reply_free(replies[SIDE_FLOAT32]);
        opd_reply_free(replies[SIDE_REDUCED]);
    }
}

void comparison_describe_model(struct comparison *comparison)
{
    struct cli *full = &comparison->daemons.clis[SIDE_FLOAT32];
    json_auto_t *daemon = daemon_ask(full, opd_request_new("describe"));

    comparison->most_bytes =
        (size_t)field_int(json_object_get(daemon, "limits"), "max_message_bytes");
    comparison->model = daemon_ask(full, model_request(full, "describe"));
    const json_t *outputs = json_object_get(comparison->model, "outputs");
    comparison->differences = arena_array(json_array_size(outputs), sizeof(struct difference));
    comparison->changes = json_array();
    comparison->boxes.min_score =
        field_double(json_object_get(comparison->model, "task"), "min_score");
    FOR_EACH_JSON (output, index, outputs) {
        const char *last = field_text(output, "postprocess");

        comparison->differences[index].probabilities =
            strcmp(last, "softmax") == 0 || strcmp(last, "sigmoid") == 0;
        json_array_append_new(comparison->changes, json_array());
    }
}

/* With one input, each file is a case. With more, the files together are one. */
void comparison_run(struct comparison *comparison, const struct options *options,
                    struct words files)
{
    bool apart =
        comparison->detects || json_array_size(json_object_get(comparison->model, "inputs")) == 1;
    size_t count = apart ? files.count : 1;
    struct opctl_progress progress = progress_start(count);

    progress.step = comparison->step;
    comparison->runs = (size_t)option_int(
        options, OPTION_RUNS, (int64_t)((LEAST_TIMINGS + count - 1) / count), 1, MOST_RUNS);
    comparison->times[SIDE_FLOAT32] = arena_array(count * comparison->runs, sizeof(double));
    comparison->times[SIDE_REDUCED] = arena_array(count * comparison->runs, sizeof(double));
    comparison->ratios = arena_array(count * comparison->runs, sizeof(double));
    for (size_t i = 0; i < count; i++) {
        const struct arena_block *mark = arena_mark();
        const char *file = files.items[i];
        opd_request *request = !apart ? tensor_request(comparison, files)
                               : !comparison->only_images && is_tensor_file(file)
                                   ? tensor_request(comparison, (struct words){1, &file})
                                   : image_request(comparison, file);

        run_case(comparison, request, file);
        opd_request_free(request);
        comparison->daemons.clis[SIDE_FLOAT32].hint = NULL;
        arena_release(mark);
        progress_show(&progress, i + 1);
    }
    progress_clear(&progress);
    comparison->cases = count;
}

json_t *comparison_report(struct comparison *comparison, size_t passed_over)
{
    json_t *report = report_new();
    json_t *outputs = json_array();
    size_t count = comparison->timings;

    FOR_EACH_JSON (port, index, json_object_get(comparison->model, "outputs")) {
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
                          (json_int_t)comparison->cases, "passed_over", (json_int_t)passed_over,
                          "runs", (json_int_t)count, "float32_compute_us",
                          quantile(comparison->times[SIDE_FLOAT32], count, 0.5), "compute_us",
                          quantile(comparison->times[SIDE_REDUCED], count, 0.5), "speedup",
                          comparison->rounded ? json_real(quantile(comparison->ratios, count, 0.5))
                                              : json_null(),
                          "outputs", outputs));
    json_decref(comparison->changes);
    json_decref(comparison->model);
    return report;
}

static const char *agreement_text(const json_t *output, const char *key)
{
    const json_t *agreement = json_object_get(output, key);

    return json_is_object(agreement) ? arena_text("%s of %s", field_text(agreement, "same"),
                                                  field_text(agreement, "samples"))
                                     : "";
}

static const char *share_text(const json_t *output, const char *key)
{
    return json_is_number(json_object_get(output, key))
               ? arena_text("%.2f%%", 100 * field_double(output, key))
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
                  arena_text("%.4f", field_double(change, "float32_score")),
                  field_text(change, "class"));
    }
    if (count > 0) {
        say("In %s, the top class of %s changes for %s%s:", precision, field_text(output, "name"),
            count_text((int64_t)count, "sample"),
            count > MOST_CHANGES_SHOWN ? "; --json lists them all" : "");
    }
    table.gap_after = true;
    table_print(&table);
}

void comparison_print(const json_t *report, const struct comparison *comparison)
{
    struct table table = TABLE("OUTPUT", ">MAX ERROR", ">OF LARGEST", ">RMS", ">SAME TOP CLASS",
                               ">WHERE OVER 0.5", ">NOT FINITE", ">OTHER SHAPES");

    FOR_EACH_JSON (output, index, json_object_get(report, "outputs")) {
        TABLE_ROW(&table, field_text(output, "name"),
                  arena_text("%.3g", field_double(output, "max_error")),
                  share_text(output, "max_relative_error"),
                  share_text(output, "rms_relative_error"), agreement_text(output, "top_class"),
                  agreement_text(output, "confident_top_class"), count_if_any(output, "not_finite"),
                  count_if_any(output, "other_shapes"));
    }
    table_print(&table);
    say_gap();
    FOR_EACH_JSON (output, index, json_object_get(report, "outputs")) {
        print_changes(output, comparison->precision);
    }
    if (comparison->detects) {
        box_agreement_print(&comparison->boxes, comparison->precision);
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

#include "client/opctl/commands/infer_outputs.h"

#include "client/opctl/io/files.h"
#include "client/opctl/output/table.h"
#include "client/opctl/util/assign.h"
#include "client/opctl/util/axes.h"
#include "client/opctl/util/element.h"
#include "client/opctl/util/report.h"
#include "proto/util/textfile.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>

enum {
    PREVIEW = 8, /* values */
};

static void add_statistics(json_t *output, const opd_tensor *tensor)
{
    int64_t count = opd_shape_count(tensor->rank, tensor->shape);
    int64_t finite = 0;
    double least = INFINITY;
    double most = -INFINITY;
    double sum = 0;

    for (int64_t offset = 0; offset < count; offset++) { /* it is dense */
        double value = element_at(tensor, offset);

        if (isfinite(value)) {
            least = fmin(least, value);
            most = fmax(most, value);
            sum += value;
            finite++;
        }
    }
    json_object_set_new(output, "min", json_from_double(least));
    json_object_set_new(output, "max", json_from_double(most));
    json_object_set_new(output, "mean", json_from_double(finite ? sum / (double)finite : NAN));
    json_object_set_new(output, "not_finite", json_integer(count - finite));
}

static void add_values(json_t *output, const opd_tensor *tensor)
{
    json_t *values = json_array();

    for (int64_t i = 0; i < opd_shape_count(tensor->rank, tensor->shape); i++) {
        json_array_append_new(values, element_json(tensor, element_offset(tensor, i)));
    }
    json_object_set_new(output, "values", values);
}

static const char *preview(const opd_tensor *tensor)
{
    int64_t count = opd_shape_count(tensor->rank, tensor->shape);
    const char *text = "";

    for (int64_t i = 0; i < count && i < PREVIEW; i++) {
        int64_t offset = element_offset(tensor, i);
        json_auto_t *value = element_json(tensor, offset);

        text = arena_join(text, " ",
                          json_is_integer(value) ? json_text(value)
                                                 : arena_text("%.4g", element_at(tensor, offset)));
    }
    return count > PREVIEW ? arena_join(text, " ", "...") : text;
}

/* The name comes from the model, and must not lead out of the folder. */
static const char *path_in_folder(const char *folder, const char *name)
{
    char *safe = arena_text("%s", name);

    for (char *at = safe; *at != '\0'; at++) {
        if (!isalnum((unsigned char)*at) && *at != '-' && (*at != '.' || at == safe)) {
            *at = '_';
        }
    }
    return arena_text("%s/%s.npy", folder, safe);
}

/* For each output, its file or NULL. */
static const char **choose_files(const struct options *options, const struct words *names)
{
    struct assignment files = assign(&options->values[OPTION_OUTPUT], names, "output");
    const char *folder = option_text(options, OPTION_OUTPUT_DIR);

    if (files.unnamed.count > 0 && names->count != 1) {
        fail(OPD_INVALID_ARGUMENT,
             "--output %s does not say which output; use OUTPUT=FILE or --output-dir for: %s",
             files.unnamed.items[0], words_text(names));
    }
    if (folder && mkdir(folder, 0777) != 0 && errno != EEXIST) {
        fail(OPD_INVALID_ARGUMENT, "cannot create %s: %s", folder, strerror(errno));
    }
    for (size_t i = 0; i < names->count; i++) {
        files.named[i] = assigned(&files, i);
        if (!files.named[i] && folder) {
            files.named[i] = path_in_folder(folder, names->items[i]);
        }
        for (size_t other = 0; files.named[i] && other < i; other++) {
            if (files.named[other] && strcmp(files.named[other], files.named[i]) == 0) {
                fail(OPD_INVALID_ARGUMENT,
                     "outputs \"%s\" and \"%s\" would both be %s; give one a file with --output",
                     names->items[other], names->items[i], files.named[i]);
            }
        }
    }
    return files.named;
}

static void save(const struct options *options, const opd_reply *reply, const char **files)
{
    const char *axes = option_text(options, OPTION_OUTPUT_AXES);
    size_t count = opd_reply_output_count(reply);
    opd_tensor *arrays = arena_array(count, sizeof *arrays);
    bool used = false;

    for (size_t i = 0; i < count; i++) {
        if (files[i] && axes && axes_from_logical(opd_reply_output(reply, i), axes, &arrays[i])) {
            used = true;
        } else {
            arrays[i] = *opd_reply_output(reply, i);
        }
    }
    if (axes && !used) {
        fail(OPD_INVALID_ARGUMENT, "--output-axes %s fits no output that is being saved", axes);
    }
    for (size_t i = 0; i < count; i++) {
        if (files[i]) {
            file_save_tensor(files[i], &arrays[i]);
        }
    }
}

/* Empty lines at the end are no labels. Nor are lines of spaces there, unless the classes need
 * them: an alphabet may end in the space. */
static json_t *read_labels(const char *path, size_t classes)
{
    json_t *labels = json_array();
    size_t count = 0;

    for (char *rest = file_load_text(path), *line; (line = textfile_line(&rest));) {
        json_array_append_new(labels, json_from_text(line));
        if (line[0] && (line[0] != ' ' || json_array_size(labels) <= classes)) {
            count = json_array_size(labels);
        }
    }
    while (json_array_size(labels) > count) {
        (void)json_array_remove(labels, json_array_size(labels) - 1);
    }
    return labels;
}

static void add_labels(const json_t *samples, const char *path, const opd_tensor *scores)
{
    json_auto_t *labels = read_labels(path, scores ? (size_t)scores->shape[1] : SIZE_MAX);

    if (scores && (int64_t)json_array_size(labels) != scores->shape[1]) {
        fail(OPD_INVALID_ARGUMENT, "%s has %s; expected one for each of the %s", path,
             count_text((int64_t)json_array_size(labels), "line"),
             count_text(scores->shape[1], "score"));
    }
    FOR_EACH_JSON (classes, sample, samples) {
        FOR_EACH_JSON (class, place, classes) {
            json_object_set(class, "label",
                            json_array_get(labels, (size_t)field_int(class, "index")));
        }
    }
}

static void print_classes(const json_t *samples)
{
    struct table table = TABLE(">SAMPLE", ">RANK", ">CLASS", ">SCORE", "LABEL");

    FOR_EACH_JSON (classes, sample, samples) {
        FOR_EACH_JSON (class, place, classes) {
            bool finite = json_is_number(json_object_get(class, "score"));

            TABLE_ROW(&table, arena_text("%zu", sample), arena_text("%zu", place + 1),
                      field_text(class, "index"),
                      finite ? arena_text("%.4f", field_double(class, "score")) : "not finite",
                      field_text(class, "label"));
        }
    }
    table_print(&table);
}

static void describe_outputs(json_t *outputs, const opd_reply *reply, const struct words *names,
                             const char **files, bool print)
{
    struct table table = TABLE("OUTPUT", "DTYPE", "SHAPE", "FORMAT", ">MIN", ">MAX", ">MEAN",
                               ">NOT FINITE", "FILE", "VALUES");

    for (size_t i = 0; i < names->count; i++) {
        const opd_tensor *tensor = opd_reply_output(reply, i);
        json_t *output = json_is_array(outputs) ? json_array_get(outputs, i)
                                                : json_object_get(outputs, names->items[i]);

        add_statistics(output, tensor);
        if (files[i]) {
            json_object_set_new(output, "file", json_from_text(files[i]));
        } else if (report_is_json()) {
            add_values(output, tensor);
        }
        if (print || files[i]) {
            TABLE_ROW(&table, names->items[i], field_text(output, "dtype"),
                      field_shape(output, "shape"), field_text(output, "format"),
                      field_text(output, "min"), field_text(output, "max"),
                      field_text(output, "mean"),
                      field_int(output, "not_finite") ? field_text(output, "not_finite") : "",
                      field_text(output, "file"), files[i] ? "" : preview(tensor));
        }
    }
    table.gap_before = !print;
    table_print(&table);
}

void outputs_report(const struct cli *cli, const opd_reply *reply)
{
    json_auto_t *result = json_from_item(opd_reply_root(reply));
    const json_t *classes = json_object_get(result, "classes");
    const json_t *info = json_object_get(result, "info");
    const char *labels = option_text(cli->options, OPTION_LABELS);
    struct words names = {.count = opd_reply_output_count(reply)};

    names.items = arena_array(names.count, sizeof *names.items);
    for (size_t i = 0; i < names.count; i++) {
        const char *name = opd_reply_output_name(reply, i);

        names.items[i] = name ? name : arena_text("%zu", i);
    }
    if (labels) {
        add_labels(classes, labels, opd_reply_output(reply, 0));
    }
    const char **files = choose_files(cli->options, &names);
    save(cli->options, reply, files);
    print_classes(classes);
    describe_outputs(json_object_get(result, "outputs"), reply, &names, files,
                     !json_is_array(classes));
    say_gap();
    say("Computed in %s on %s, in a batch of %s, with %s.",
        time_text(field_double(info, "compute_us")), field_text(info, "device"),
        field_text(info, "batch"), count_text(field_int(info, "conversions"), "conversion"));
    report_json(result);
}

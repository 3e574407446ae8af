#include "client/opctl/outputs.h"

#include "client/opctl/assign.h"
#include "client/opctl/axes.h"
#include "client/opctl/files.h"
#include "client/opctl/report.h"
#include "client/opctl/table.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum {
    PREVIEW = 8, /* values */
};

static double from_float16(uint16_t bits)
{
    int exponent = bits >> 10 & 31;
    int fraction = bits & 1023;
    double magnitude = ldexp(exponent ? fraction + 1024 : 2 * fraction, exponent - 25);

    if (exponent == 31) {
        magnitude = fraction ? NAN : INFINITY;
    }
    return bits >> 15 ? -magnitude : magnitude;
}

static double from_bfloat16(uint16_t bits)
{
    uint32_t wide = (uint32_t)bits << 16;
    float value;

    memcpy(&value, &wide, sizeof value);
    return value;
}

static double element_at(const opd_tensor *tensor, int64_t offset)
{
    switch (tensor->dtype) {
    case OPD_FLOAT32:
        return ((const float *)tensor->data)[offset];
    case OPD_FLOAT16:
        return from_float16(((const uint16_t *)tensor->data)[offset]);
    case OPD_BFLOAT16:
        return from_bfloat16(((const uint16_t *)tensor->data)[offset]);
    case OPD_FLOAT64:
        return ((const double *)tensor->data)[offset];
    case OPD_INT8:
        return ((const int8_t *)tensor->data)[offset];
    case OPD_INT16:
        return ((const int16_t *)tensor->data)[offset];
    case OPD_INT32:
        return ((const int32_t *)tensor->data)[offset];
    case OPD_INT64:
        return (double)((const int64_t *)tensor->data)[offset];
    default:
        return ((const uint8_t *)tensor->data)[offset];
    }
}

static json_t *element_json(const opd_tensor *tensor, int64_t offset)
{
    switch (tensor->dtype) {
    case OPD_FLOAT32:
    case OPD_FLOAT16:
    case OPD_BFLOAT16:
    case OPD_FLOAT64:
        return json_from_double(element_at(tensor, offset));
    case OPD_INT64:
        return json_integer(((const int64_t *)tensor->data)[offset]);
    case OPD_BOOL:
        return json_boolean(element_at(tensor, offset) != 0);
    default:
        return json_integer((json_int_t)element_at(tensor, offset));
    }
}

/* Where the element lies that is at `index` in logical order. */
static int64_t offset_of(const opd_tensor *tensor, int64_t index)
{
    int64_t offset = 0;

    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        offset += index % tensor->shape[axis] * tensor->strides[axis];
        index /= tensor->shape[axis];
    }
    return offset;
}

double output_value(const opd_tensor *tensor, int64_t index)
{
    return element_at(tensor, offset_of(tensor, index));
}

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
        json_array_append_new(values, element_json(tensor, offset_of(tensor, i)));
    }
    json_object_set_new(output, "values", values);
}

static const char *preview(const opd_tensor *tensor)
{
    int64_t count = opd_shape_count(tensor->rank, tensor->shape);
    const char *text = "";

    for (int64_t i = 0; i < count && i < PREVIEW; i++) {
        int64_t offset = offset_of(tensor, i);
        json_auto_t *value = element_json(tensor, offset);

        text =
            scratch_join(text, " ",
                         json_is_integer(value) ? json_text(value)
                                                : scratch_text("%.4g", element_at(tensor, offset)));
    }
    return count > PREVIEW ? scratch_join(text, " ", "...") : text;
}

/* The name comes from the model, and must not lead out of the folder. */
static const char *path_in_folder(const char *folder, const char *name)
{
    char *safe = scratch_text("%s", name);

    for (char *at = safe; *at != '\0'; at++) {
        if (!isalnum((unsigned char)*at) && *at != '-' && (*at != '.' || at == safe)) {
            *at = '_';
        }
    }
    return scratch_text("%s/%s.npy", folder, safe);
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
    opd_tensor *arrays = scratch_array(count, sizeof *arrays);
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

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static json_t *read_labels(const char *path)
{
    FILE *file = file_open(path, "r");
    json_t *labels = json_array();
    size_t capacity = 0;
    char *line = NULL;

    for (ssize_t size; (size = getline(&line, &capacity, file)) >= 0;) {
        size_t mark =
            strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) ? 0 : strlen(BYTE_ORDER_MARK);

        if (strlen(line) < (size_t)size) {
            fail(OPD_INVALID_ARGUMENT, "%s holds a zero byte; save it as UTF-8 text", path);
        }
        line[strcspn(line, "\r\n")] = '\0';
        json_array_append_new(labels, json_from_text(line + mark));
    }
    for (size_t count = json_array_size(labels);
         count > 0 && json_string_length(json_array_get(labels, count - 1)) == 0; count--) {
        (void)json_array_remove(labels, count - 1);
    }
    free(line);
    file_close(file, path);
    return labels;
}

static void add_labels(const json_t *samples, const char *path, const opd_tensor *scores)
{
    json_auto_t *labels = read_labels(path);
    json_t *classes;
    json_t *class;
    size_t sample;
    size_t place;

    if (scores && (int64_t)json_array_size(labels) != scores->shape[1]) {
        fail(OPD_INVALID_ARGUMENT, "%s has %s; expected one for each of the %s", path,
             count_text((int64_t)json_array_size(labels), "line"),
             count_text(scores->shape[1], "score"));
    }
    json_array_foreach (samples, sample, classes) {
        json_array_foreach (classes, place, class) {
            json_object_set(class, "label",
                            json_array_get(labels, (size_t)field_int(class, "index")));
        }
    }
}

static void print_classes(const json_t *samples)
{
    struct table table = TABLE(">SAMPLE", ">RANK", ">CLASS", ">SCORE", "LABEL");
    json_t *classes;
    json_t *class;
    size_t sample;
    size_t place;

    json_array_foreach (samples, sample, classes) {
        json_array_foreach (classes, place, class) {
            bool finite = json_is_number(json_object_get(class, "score"));

            TABLE_ROW(&table, scratch_text("%zu", sample), scratch_text("%zu", place + 1),
                      field_text(class, "index"),
                      finite ? scratch_text("%.4f", field_double(class, "score")) : "not finite",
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
    if (!print && table_has_rows(&table)) {
        say_gap();
    }
    table_print(&table);
}

void outputs_report(const struct session *session, const opd_reply *reply)
{
    json_auto_t *result = json_from_item(opd_reply_root(reply));
    const json_t *classes = json_object_get(result, "classes");
    const json_t *info = json_object_get(result, "info");
    const char *labels = option_text(session->options, OPTION_LABELS);
    struct words names = {.count = opd_reply_output_count(reply)};

    names.items = scratch_array(names.count, sizeof *names.items);
    for (size_t i = 0; i < names.count; i++) {
        const char *name = opd_reply_output_name(reply, i);

        names.items[i] = name ? name : scratch_text("%zu", i);
    }
    if (labels) {
        add_labels(classes, labels, opd_reply_output(reply, 0));
    }
    const char **files = choose_files(session->options, &names);
    save(session->options, reply, files);
    print_classes(classes);
    describe_outputs(json_object_get(result, "outputs"), reply, &names, files,
                     !json_is_array(classes));
    say_gap();
    say("Computed in %s on %s, in a batch of %s, with %s.",
        time_text(field_double(info, "compute_us")), field_text(info, "device"),
        field_text(info, "batch"), count_text(field_int(info, "conversions"), "conversion"));
    report_json(result);
}

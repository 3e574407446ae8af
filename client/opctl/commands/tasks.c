/* detect, segment, embed and render: what a model makes of image files. */
#include "client/opctl/commands/commands.h"

#include "client/opctl/commands/file_batch.h"
#include "client/opctl/io/files.h"
#include "client/opctl/io/result_files.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/element.h"
#include "client/opctl/util/report.h"

#include <stdlib.h>
#include <string.h>

struct task_command {
    const struct cli *cli;
    const char *method;
    const char *folder;  /* for a file of each result, or NULL */
    const char *png_key; /* of the reply's list of PNG files; NULL if results are tensors */
    const char **saved;
};

static bool takes_images(const json_t *model)
{
    bool takes = json_is_object(json_object_get(json_object_get(model, "task"), "preprocess"));

    FOR_EACH_JSON (input, index, json_object_get(model, "inputs")) {
        takes |= json_is_object(json_object_get(input, "preprocess"));
    }
    return takes;
}

static const char *prepare(void *context, const struct words *paths, const json_t *model)
{
    struct task_command *task = context;
    const char *name = task->cli->subject;

    if (strcmp(task->method, "detect") == 0 && !option_is_set(task->cli->options, OPTION_DECODER) &&
        !field_text(json_object_get(model, "task"), "decoder")[0]) {
        fail(OPD_INVALID_ARGUMENT,
             "model \"%s\" does not say how its outputs hold boxes; if it is a detector, name its "
             "decoder under [task] in %s.ini",
             name, name);
    }
    if (!takes_images(model)) {
        fail_without_images(task->cli);
    }
    if (task->folder) {
        task->saved = result_files_name(task->folder, paths, task->png_key ? ".png" : ".npy");
    }
    return NULL;
}

static void add_fraction(const struct options *options, enum option_id id, opd_request *request,
                         const char *key)
{
    if (option_is_set(options, id)) {
        opd_request_add_double(request, key, option_fraction(options, id));
    }
}

static void add_detect_options(const struct options *options, opd_request *request)
{
    const struct words *classes = &options->values[OPTION_CLASS];

    add_fraction(options, OPTION_MIN_SCORE, request, "min_score");
    add_fraction(options, OPTION_IOU, request, "iou");
    opd_request_add_string(request, "decoder", option_text(options, OPTION_DECODER));
    opd_request_add_bool(request, "draw", option_is_set(options, OPTION_DRAW));
    if (option_is_set(options, OPTION_MAX_DETECTIONS)) {
        opd_request_add_int(request, "max_detections",
                            option_int(options, OPTION_MAX_DETECTIONS, 0, 1, INT32_MAX));
    }
    if (option_is_set(options, OPTION_AGNOSTIC)) {
        opd_request_add_bool(request, "agnostic", true);
    }
    if (classes->count == 0) {
        return;
    }
    opd_request_begin_list(request, "classes");
    for (size_t i = 0; i < classes->count; i++) {
        const char *class = classes->items[i];

        if (class[0] && !class[strspn(class, "0123456789")]) {
            opd_request_add_int(request, NULL, strtoll(class, NULL, 10));
        } else {
            opd_request_add_string(request, NULL, class);
        }
    }
    opd_request_end(request);
}

static opd_request *make_request(void *context)
{
    const struct task_command *task = context;
    opd_request *request = model_request(task->cli, task->method);

    add_queue_options(task->cli, request);
    if (task->png_key) {
        opd_request_add_bool(request, "png", true);
    }
    if (strcmp(task->method, "detect") == 0) {
        add_detect_options(task->cli->options, request);
    } else {
        opd_request_add_string(request, "output", option_text(task->cli->options, OPTION_SELECT));
    }
    return request;
}

static void save_png(const opd_item *item, const char *path)
{
    size_t size = 0;
    const void *bytes = opd_item_bytes(item, &size);

    if (!bytes) {
        fail(OPD_INTERNAL, "the reply has no PNG file");
    }
    FILE *file = file_open(path, "wb");
    (void)fwrite(bytes, 1, size, file);
    file_close(file, path);
}

static void read_embedding(const opd_reply *reply, const char *path, json_t *result)
{
    opd_tensor vector;

    if (!opd_reply_result(reply, 0, &vector) || vector.dtype != OPD_FLOAT32 || vector.rank != 1) {
        fail(OPD_INTERNAL, "the reply has no embedding");
    }
    if (path) {
        file_save_tensor(path, &vector);
        return;
    }
    json_t *values = json_array();
    for (int64_t i = 0; i < vector.shape[0]; i++) {
        json_array_append_new(values, json_from_double(((const float *)vector.data)[i]));
    }
    json_object_set_new(result, "embedding", values);
}

/* Gives the tensors among a pipeline's results their `data`, which json_from_item() leaves out. */
/* NOLINTNEXTLINE(misc-no-recursion): a reply's nesting is bounded */
static void add_elements(const opd_item *item, json_t *json)
{
    opd_tensor tensor;

    if (opd_item_find(item, "dtype") && opd_item_tensor(item, &tensor)) {
        json_t *data = json_array();

        for (int64_t i = 0; i < opd_shape_count(tensor.rank, tensor.shape); i++) {
            json_array_append_new(data, element_json(&tensor, element_offset(&tensor, i)));
        }
        json_object_clear(json);
        json_object_set_new(json, "dtype", json_string(opd_dtype_name(tensor.dtype)));
        json_object_set_new(json, "shape", json_from_ints(tensor.rank, tensor.shape));
        json_object_set_new(json, "data", data);
        return;
    }
    for (size_t i = 0; i < opd_item_count(item); i++) {
        add_elements(opd_item_at(item, i), json_is_array(json)
                                               ? json_array_get(json, i)
                                               : json_object_get(json, opd_item_key(item, i)));
    }
}

static void read_results(void *context, size_t index, const opd_reply *reply, json_t *result)
{
    const struct task_command *task = context;
    const opd_item *detections = opd_item_find(opd_reply_root(reply), "detections");
    const char *path = task->saved ? task->saved[index] : NULL;

    if (detections) {
        json_object_set_new(result, "detections", json_from_item(opd_item_at(detections, 0)));
        add_elements(opd_item_at(detections, 0), json_object_get(result, "detections"));
    }
    if (!task->png_key) {
        read_embedding(reply, path, result);
    } else if (path) {
        save_png(opd_item_at(opd_item_find(opd_reply_root(reply), task->png_key), 0), path);
    }
    if (path) {
        json_object_set_new(result, "saved", json_from_text(path));
    }
}

/* Of a tensor, or of a map of them. */
static const char *tensors_text(const json_t *result)
{
    const char *text = "";
    const char *name;
    json_t *tensor;

    if (json_is_string(json_object_get(result, "dtype"))) {
        return arena_text("%s%s", field_text(result, "dtype"), field_shape(result, "shape"));
    }
    json_object_foreach ((json_t *)result, name, tensor) {
        text = arena_join(
            text, ", ",
            arena_text("%s %s%s", name, field_text(tensor, "dtype"), field_shape(tensor, "shape")));
    }
    return text;
}

/* A detection or a class, and indented below it what a pipeline's steps made of it. */
/* NOLINTNEXTLINE(misc-no-recursion): a reply's nesting is bounded */
static void print_detection(const json_t *detection, int indent, const char *lead)
{
    const char *corners = "";
    const char *step;
    json_t *result;

    FOR_EACH_JSON (corner, place, json_object_get(detection, "box")) {
        corners = arena_join(corners, ",", arena_text("%.0f", json_number_value(corner)));
    }
    print_scored(detection, arena_text("%*s%s", indent, "", lead),
                 corners[0] ? arena_text("  [%s]", corners) : "");
    json_object_foreach (json_object_get(detection, "results"), step, result) {
        FOR_EACH_JSON (inner, index, result) {
            print_detection(inner, indent + 2, arena_text("%s: ", step));
        }
        if (json_array_size(result) == 0) {
            say("%9s  %*s%s: %s", "-", indent + 2, "", step,
                json_is_array(result) ? "nothing found" : tensors_text(result));
        }
    }
}

static void print_results(const json_t *result)
{
    const json_t *detections = json_object_get(result, "detections");

    FOR_EACH_JSON (detection, index, detections) {
        print_detection(detection, 0, "");
    }
    if (detections && json_array_size(detections) == 0) {
        say("%9s  nothing found", "-");
    }
    FOR_EACH_JSON (value, index, json_object_get(result, "embedding")) {
        (void)printf("%s%.6g%s", index ? " " : "  ", json_number_value(value),
                     index + 1 == json_array_size(json_object_get(result, "embedding")) ? "\n"
                                                                                        : "");
    }
    if (json_object_get(result, "saved")) {
        say("  saved %s", field_text(result, "saved"));
    }
}

static void run(struct cli *cli, struct task_command task, const char *verb)
{
    task.cli = cli;
    opd_request_free(
        make_request(&task)); /* so that a bad option is told before anything is done */
    file_batch_run(cli, &(struct file_command){verb, &task, prepare, make_request, read_results,
                                               print_results});
}

static const char *needed_folder(const struct cli *cli, const char *command)
{
    if (!option_is_set(cli->options, OPTION_OUTPUT_DIR)) {
        fail_usage("%s needs --output-dir, for the PNG files that it writes", command);
    }
    return option_text(cli->options, OPTION_OUTPUT_DIR);
}

void command_detect(struct cli *cli)
{
    const char *folder = option_text(cli->options, OPTION_DRAW);

    run(cli, (struct task_command){.method = "detect", folder, "pictures"}, "searched");
}

void command_segment(struct cli *cli)
{
    run(cli,
        (struct task_command){.method = "segment", needed_folder(cli, "segment"), "class_maps"},
        "segmented");
}

void command_embed(struct cli *cli)
{
    run(cli, (struct task_command){.method = "embed", option_text(cli->options, OPTION_OUTPUT_DIR)},
        "embedded");
}

void command_render(struct cli *cli)
{
    run(cli, (struct task_command){.method = "render", needed_folder(cli, "render"), "pictures"},
        "rendered");
}

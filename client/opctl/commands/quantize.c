/* quantize: makes an int8 model. A private daemon says how the float one takes pictures, opd-check
 * calibrates and writes the new one, and a second daemon serves that for the comparison. */
#include "client/opctl/commands/commands.h"

#include "client/opctl/commands/comparison.h"
#include "client/opctl/io/checker.h"
#include "client/opctl/io/files.h"
#include "client/opctl/io/image_files.h"
#include "client/opctl/io/new_model.h"
#include "client/opctl/output/progress.h"
#include "client/opctl/output/table.h"
#include "client/opctl/util/assign.h"
#include "client/opctl/util/report.h"
#include "proto/msgpack/pack.h"

#include <stdlib.h>
#include <string.h>

enum {
    LEAST_PICTURES = 8,
    ADVISED_PICTURES = 50, /* to calibrate on */
    DEFAULT_PICTURES = 200,
    MOST_UNREADABLE_SHOWN = 10,
};

static const char *read_output(const struct options *options)
{
    const char *path = option_text(options, OPTION_OUTPUT);

    if (!path || !ends_with(path, ".onnx")) {
        fail_usage("quantize needs -o FILE.onnx, to name the new model");
    }
    return path;
}

/* A folder's first files are often alike, such as the frames of one scene. The order depends only
 * on their number, so the same pictures give the same model. */
static void shuffle(struct words *paths)
{
    unsigned short seed[3] = {0};

    for (size_t left = paths->count; left > 1; left--) {
        const char **chosen = &paths->items[(size_t)nrand48(seed) % left];
        const char *path = *chosen;

        *chosen = paths->items[left - 1];
        paths->items[left - 1] = path;
    }
}

static void check_inputs(const struct comparison *comparison)
{
    const struct model_files *model = &comparison->daemons.model;
    const json_t *inputs = json_object_get(comparison->model, "inputs");

    if (!comparison->detects && json_array_size(inputs) != 1) {
        fail(OPD_UNSUPPORTED,
             "%s has %s, and pictures can calibrate only a detector or a model with one",
             model->file, count_text((int64_t)json_array_size(inputs), "input"));
    }
    if (!comparison->detects &&
        !json_is_object(json_object_get(json_array_get(inputs, 0), "preprocess"))) {
        fail(OPD_INVALID_ARGUMENT,
             "%s does not say how it takes pictures; an [input] section in %s.ini beside it does "
             "that",
             model->file, model->name);
    }
}

/* ---- opd-check's job, which daemon/quantize/quantize_model.h describes ---- */

static void pack_json(struct pack *pack, const char *key, json_t *value)
{
    const char *name;
    json_t *member;

    if (json_is_object(value)) {
        pack_map(pack, key);
        json_object_foreach (value, name, member) {
            pack_json(pack, name, member);
        }
        pack_end(pack);
    } else if (json_is_array(value)) {
        pack_array(pack, key);
        FOR_EACH_JSON (item, index, value) {
            pack_json(pack, NULL, item);
        }
        pack_end(pack);
    } else if (json_is_integer(value)) {
        pack_int(pack, key, json_integer_value(value));
    } else if (json_is_real(value)) {
        pack_double(pack, key, json_real_value(value));
    } else if (json_is_boolean(value)) {
        pack_bool(pack, key, json_is_true(value));
    } else {
        pack_string(pack, key, json_string_value(value));
    }
}

static void pack_word(struct pack *pack, const char *key, const char *word)
{
    void *bytes = pack_bin(pack, key, strlen(word) + 1);

    if (bytes) {
        memcpy(bytes, word, strlen(word) + 1);
    }
}

static void pack_words(struct pack *pack, const char *key, const struct words *words)
{
    pack_array(pack, key);
    for (size_t i = 0; i < words->count; i++) {
        pack_word(pack, NULL, words->items[i]);
    }
    pack_end(pack);
}

struct quantize_job {
    json_t *model;
    const struct words *pictures;
    int64_t max_pictures;
    const struct words *keep_float;
    const char *output;
};

static void write_job(const struct quantize_job *job, const char *path)
{
    FILE *file = file_open(path, "wb");
    struct pack pack;

    pack_init(&pack);
    pack_map(&pack, NULL);
    pack_json(&pack, "model", job->model);
    pack_words(&pack, "pictures", job->pictures);
    pack_int(&pack, "max_pictures", job->max_pictures);
    pack_words(&pack, "keep_float", job->keep_float);
    pack_word(&pack, "output", job->output);
    pack_end(&pack);
    if (pack.failed) {
        fail_out_of_memory();
    }
    (void)fwrite(pack.data, 1, pack.size, file);
    pack_fini(&pack);
    file_close(file, path);
}

static void show_progress(void *context, const char *step, size_t done, size_t total)
{
    struct opctl_progress *progress = context;

    if (!step || !progress->step || strcmp(step, progress->step) != 0) {
        progress_clear(progress);
        *progress = progress_start(total);
        progress->step = step ? escaped(step) : NULL;
    }
    progress_show(progress, done);
}

static json_t *run_job(const struct quantize_job *job, const struct options *options,
                       const struct private_daemons *daemons)
{
    const char *path = arena_text("%s/job", daemons->folder);
    int threads = (int)option_int(options, OPTION_THREADS, 0, 1, INT16_MAX);
    const char *task[] = {"--quantize-model", daemons->model.file,      "--job", path,
                          "--threads",        arena_text("%d", threads)};
    struct opctl_progress progress = {0};

    write_job(job, path);
    return checker_run(options, (struct words){COUNT_OF(task), task},
                       &(struct checker_listener){show_progress, &progress});
}

/* ---- The report ---- */

static const char *picture_at(const struct words *pictures, const json_t *index)
{
    if (!json_is_integer(index) || (size_t)json_integer_value(index) >= pictures->count) {
        fail(OPD_INTERNAL, "opd-check's answer names no picture");
    }
    return pictures->items[json_integer_value(index)];
}

static struct words list_held_out(const json_t *result, const struct words *pictures)
{
    const json_t *indices = json_object_get(result, "held_out");
    struct words paths = {json_array_size(indices),
                          arena_array(json_array_size(indices), sizeof *paths.items)};

    FOR_EACH_JSON (item, index, indices) {
        paths.items[index] = picture_at(pictures, item);
    }
    return paths;
}

static void add_to_report(json_t *report, const json_t *result, const struct words *pictures,
                          const struct new_model *model)
{
    json_t *unreadable = json_array();
    json_t *files = json_array();

    FOR_EACH_JSON (item, index, json_object_get(result, "unreadable")) {
        const char *file = picture_at(pictures, json_object_get(item, "index"));

        json_array_append_new(unreadable, json_pack("{s:o, s:O}", "file", json_from_text(file),
                                                    "message", json_object_get(item, "message")));
    }
    for (size_t i = model->count; i-- > 0;) {
        json_array_append_new(files, json_from_text(model->files[i].path));
    }
    json_object_update_new(report, json_pack("{s:o, s:O, s:o, s:O, s:O}", "files", files,
                                             "calibrated", json_object_get(result, "calibrated"),
                                             "unreadable", unreadable, "int8_layers",
                                             json_object_get(result, "int8_layers"), "float_layers",
                                             json_object_get(result, "float_layers")));
}

static const char *cause_text(const char *cause)
{
    static const char *const texts[][2] = {
        {"asked", "--keep-float names it"},
        {"head", "it is part of the head"},
        {"softmax", "it reads a Softmax"},
        {"small", "it is too small to gain"},
        {"not_finite", "it meets numbers that are not finite"},
        {"sensitive", "rounding it costs accuracy"},
    };

    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        if (strcmp(cause, texts[i][0]) == 0) {
            return texts[i][1];
        }
    }
    return cause;
}

static void print_summary(const json_t *report)
{
    struct table table = TABLE("LAYER IN FLOAT32", "OPERATOR", "BECAUSE");
    const json_t *float_layers = json_object_get(report, "float_layers");
    const json_t *unreadable = json_object_get(report, "unreadable");
    const char *files = "";

    FOR_EACH_JSON (item, index, unreadable) {
        if (index < MOST_UNREADABLE_SHOWN) {
            say("Left out %s: %s", field_text(item, "file"), field_text(item, "message"));
        }
    }
    if (json_array_size(unreadable) > MOST_UNREADABLE_SHOWN) {
        say("Left out %zu files in all; --json lists them.", json_array_size(unreadable));
    }
    FOR_EACH_JSON (layer, index, float_layers) {
        TABLE_ROW(&table, field_text(layer, "name"), field_text(layer, "op"),
                  cause_text(field_text(layer, "cause")));
    }
    table.gap_before = json_array_size(unreadable) > 0;
    table.gap_after = true;
    table_print(&table);
    FOR_EACH_JSON (file, index, json_object_get(report, "files")) {
        files = arena_join(files, ", ", json_text(file));
    }
    say("Wrote %s.", files);
    say("It has %s in int8 and %zu in float32, calibrated on %s.",
        count_text(field_int(report, "int8_layers"), "layer"), json_array_size(float_layers),
        count_text(field_int(report, "calibrated"), "picture"));
    if (field_int(report, "calibrated") < ADVISED_PICTURES) {
        say("That is few: 100 or more, like those that it will meet, give safer ranges.");
    }
    say_gap();
    say("On the %s that were held out:", count_text(field_int(report, "cases"), "picture"));
}

void command_quantize(struct cli *cli)
{
    const struct options *options = cli->options;
    const char *output = read_output(options);
    struct image_files files = image_files_find(&cli->operands);
    struct quantize_job job = {
        .pictures = &files.paths,
        .max_pictures =
            option_int(options, OPTION_MAX_PICTURES, DEFAULT_PICTURES, LEAST_PICTURES, INT32_MAX),
        .keep_float = &options->values[OPTION_KEEP_FLOAT],
    };
    struct comparison comparison = {
        .precision = "int8", .rounded = true, .step = "Comparing", .only_images = true};
    struct private_daemons *daemons = &comparison.daemons;

    if (files.paths.count == 0) {
        fail(OPD_NOT_FOUND, "found no .jpg or .png file in %s", words_text(&cli->operands));
    }
    shuffle(&files.paths);
    struct model_files original = model_files_find(cli);
    *daemons = private_daemons_prepare(cli, &original);
    struct new_model model = new_model_plan(&original, output, daemons->folder);

    private_daemons_start(daemons, SIDE_FLOAT32, original.file, "float32");
    private_daemons_await(daemons, SIDE_FLOAT32);
    comparison_describe_model(&comparison);
    comparison.detects =
        field_text(json_object_get(comparison.model, "task"), "decoder")[0] != '\0';
    check_inputs(&comparison);

    job.model = comparison.model;
    job.output = model.files[model.count - 1].draft;
    json_auto_t *result = run_job(&job, options, daemons);

    private_daemons_start(daemons, SIDE_REDUCED, job.output, "float32");
    private_daemons_await(daemons, SIDE_REDUCED);
    comparison_run(&comparison, options, list_held_out(result, &files.paths));
    new_model_save(&model);
    private_daemons_stop(daemons);

    json_auto_t *report = comparison_report(&comparison, files.passed_over);
    json_object_set_new(report, "boxes",
                        comparison.detects ? box_agreement_json(&comparison.boxes) : json_null());
    add_to_report(report, result, &files.paths, &model);
    print_summary(report);
    comparison_print(report, &comparison);
    report_json(report);
}

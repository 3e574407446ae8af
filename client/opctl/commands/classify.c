/* classify: the best classes of image files. */
#include "client/opctl/commands/commands.h"

#include "client/opctl/commands/file_batch.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"

enum {
    DEFAULT_TOP_K = 5,
};

struct classifier {
    const struct cli *cli;
    const char *output; /* NULL if --select names it */
};

static const char *choose_input(const struct cli *cli, const json_t *inputs)
{
    const json_t *input = json_array_get(inputs, 0);

    if (json_array_size(inputs) != 1) {
        fail(OPD_INVALID_ARGUMENT, "model \"%s\" has %zu inputs, and classify can fill only one",
             cli->subject, json_array_size(inputs));
    }
    if (!json_is_object(json_object_get(input, "preprocess"))) {
        fail_without_images(cli);
    }
    return field_text(input, "name");
}

static bool holds_scores(const json_t *output)
{
    const json_t *shape = json_object_get(output, "shape");

    for (size_t axis = 2; axis < json_array_size(shape); axis++) {
        if (json_integer_value(json_array_get(shape, axis)) != 1) {
            return false;
        }
    }
    return !json_is_array(shape) || json_array_size(shape) >= 2;
}

/* The one output with scores, or the one of those that has labels. */
static const char *choose_output(const struct cli *cli, const json_t *outputs)
{
    const char *names[2] = {NULL, NULL};
    size_t counts[2] = {0, 0};
    const char *all = "";

    FOR_EACH_JSON (output, index, outputs) {
        bool labelled = field_int(output, "label_count") > 0;

        all = arena_join(
            all, ", ",
            arena_text("%s %s", field_text(output, "name"), field_shape(output, "shape")));
        if (holds_scores(output)) {
            names[labelled] = field_text(output, "name");
            counts[labelled]++;
        }
    }
    bool labelled = counts[1] > 0;
    if (counts[labelled] != 1) {
        fail(OPD_INVALID_ARGUMENT, "%s; the outputs of \"%s\" are: %s",
             counts[labelled] ? "name one output with --select"
                              : "classify needs an output of scores, shaped [N,C]",
             cli->subject, all);
    }
    return names[labelled];
}

static const char *prepare(void *context, const struct words *paths, const json_t *model)
{
    struct classifier *classifier = context;
    const char *input = choose_input(classifier->cli, json_object_get(model, "inputs"));

    (void)paths;
    if (!option_is_set(classifier->cli->options, OPTION_SELECT)) {
        classifier->output = choose_output(classifier->cli, json_object_get(model, "outputs"));
    }
    return input;
}

static opd_request *make_request(void *context)
{
    const struct classifier *classifier = context;
    const struct cli *cli = classifier->cli;
    opd_request *request = model_request(cli, "infer");

    add_run_options(cli, request);
    opd_request_add_int(request, "top_k",
                        option_int(cli->options, OPTION_TOP_K, DEFAULT_TOP_K, 1, INT32_MAX));
    if (classifier->output) {
        opd_request_begin_list(request, "outputs");
        opd_request_add_string(request, NULL, classifier->output);
        opd_request_end(request);
    }
    return request;
}

static void read_classes(void *context, size_t index, const opd_reply *reply, json_t *result)
{
    const opd_item *classes = opd_item_find(opd_reply_root(reply), "classes");

    (void)context;
    (void)index;
    json_object_set_new(result, "classes", json_from_item(opd_item_at(classes, 0)));
}

static void print_classes(const json_t *result)
{
    FOR_EACH_JSON (class, index, json_object_get(result, "classes")) {
        print_scored(class, "", "");
    }
}

void command_classify(struct cli *cli)
{
    struct classifier classifier = {.cli = cli};

    file_batch_run(cli, &(struct file_command){"classified", &classifier, prepare, make_request,
                                               read_classes, print_classes});
}

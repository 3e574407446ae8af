/* classify: the best classes of image files. Several files are in flight, so that the daemon can
 * batch them, and results are printed in the files' order. */
#include "client/opctl/commands/commands.h"

#include "client/opctl/io/image_files.h"
#include "client/opctl/output/progress.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/assign.h"
#include "client/opctl/util/report.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    DEFAULT_TOP_K = 5,
    MOST_IN_FLIGHT = 64,
    MOST_BYTES_IN_FLIGHT = 64 << 20,
    PAUSE_US = 50000, /* before a loading model or an overloaded daemon is asked again */
};

struct task {
    struct classifier *classifier;
    const char *path;
    char *bytes; /* kept until it has a result, in case it must go again */
    size_t size;
    bool in_flight;
    double first_sent; /* in the progress's seconds */
    json_t *result;    /* with `classes` or `error` */
};

struct classifier {
    struct cli *cli;
    const char *input;
    const char *output; /* NULL if --select names it */
    size_t most_bytes;

    struct task *tasks;
    size_t count;
    size_t printed;
    size_t failures;
    size_t window; /* how many may be in flight; it shrinks when the daemon is overloaded */
    size_t bytes_in_flight;
    opd_error fatal; /* a failure that every other file would meet too */
    struct opctl_progress progress;
    json_t *results;
};

static bool is_loading(struct cli *cli)
{
    json_auto_t *reply = daemon_ask(cli, opd_request_new("list_models"));
    bool loading = false;

    FOR_EACH_JSON (model, index, json_object_get(reply, "models")) {
        if (strcmp(field_text(model, "name"), cli->subject) == 0) {
            if (strcmp(field_text(model, "state"), "ready") == 0) {
                return false;
            }
            loading |= strcmp(field_text(model, "state"), "loading") == 0;
        }
    }
    return loading;
}

static bool has_time(const struct cli *cli, double seconds_spent)
{
    int64_t limit_ms = option_timeout_ms(cli->options);

    return limit_ms == 0 || seconds_spent * 1000 < (double)limit_ms;
}

static const char *choose_input(const struct cli *cli, const json_t *inputs)
{
    const json_t *input = json_array_get(inputs, 0);

    if (json_array_size(inputs) != 1) {
        fail(OPD_INVALID_ARGUMENT, "model \"%s\" has %zu inputs, and classify can fill only one",
             cli->subject, json_array_size(inputs));
    }
    if (!json_is_object(json_object_get(input, "preprocess"))) {
        fail(OPD_INVALID_ARGUMENT,
             "model \"%s\" takes tensors and no images; an [input] section in %s.ini says how to "
             "make its input from an image",
             cli->subject, cli->subject);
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

static void describe_model(struct classifier *classifier)
{
    struct cli *cli = classifier->cli;
    struct opctl_progress wait = progress_start(0);

    /* A daemon that has just been started is the usual case of a first try. */
    while (is_loading(cli) && has_time(cli, progress_seconds(&wait))) {
        (void)usleep(PAUSE_US);
    }
    json_auto_t *model = daemon_ask(cli, model_request(cli, "describe"));
    json_auto_t *daemon = daemon_ask(cli, opd_request_new("describe"));
    const json_t *limits = json_object_get(daemon, "limits");
    int64_t allowed = field_int(limits, "max_in_flight");

    classifier->input = choose_input(cli, json_object_get(model, "inputs"));
    if (!option_is_set(cli->options, OPTION_SELECT)) {
        classifier->output = choose_output(cli, json_object_get(model, "outputs"));
    }
    classifier->most_bytes = (size_t)field_int(limits, "max_message_bytes");
    classifier->window = allowed > 0 && allowed < MOST_IN_FLIGHT ? (size_t)allowed : MOST_IN_FLIGHT;
}

static void finish(struct task *task, const char *key, json_t *value)
{
    task->result = json_pack("{s:o, s:o}", "file", json_from_text(task->path), key, value);
    free(task->bytes);
    task->bytes = NULL;
}

static bool will_retry(struct task *task, const opd_error *error)
{
    struct classifier *classifier = task->classifier;
    size_t others = opd_client_pending(daemon_client(classifier->cli));

    if (error->status != OPD_OVERLOADED ||
        !has_time(classifier->cli, progress_seconds(&classifier->progress) - task->first_sent)) {
        return false;
    }
    classifier->window = others > 0 ? others : 1;
    if (others == 0) {
        (void)usleep(PAUSE_US);
    }
    return true;
}

static void on_reply(void *context, opd_reply *reply, const opd_error *error)
{
    struct task *task = context;

    task->in_flight = false;
    task->classifier->bytes_in_flight -= task->size;
    if (reply) {
        const opd_item *classes = opd_item_find(opd_reply_root(reply), "classes");

        finish(task, "classes", json_from_item(opd_item_at(classes, 0)));
        opd_reply_free(reply);
    } else if (!will_retry(task, error)) {
        finish(task, "error", json_from_error(error->status, error->message));
        if (error->status != OPD_INVALID_ARGUMENT && error->status != OPD_TOO_LARGE &&
            error->status != OPD_WORKER_CRASHED) {
            task->classifier->fatal = *error;
        }
    }
}

static opd_status send_task(struct classifier *classifier, struct task *task, opd_error *error)
{
    struct cli *cli = classifier->cli;

    if (!task->bytes) {
        task->first_sent = progress_seconds(&classifier->progress);
        if (image_file_read(task->path, classifier->most_bytes, &task->bytes, &task->size, error)) {
            return error->status;
        }
    }
    opd_request *request = model_request(cli, "infer");
    add_run_options(cli, request);
    opd_request_add_int(request, "top_k",
                        option_int(cli->options, OPTION_TOP_K, DEFAULT_TOP_K, 1, INT32_MAX));
    if (classifier->output) {
        opd_request_begin_list(request, "outputs");
        opd_request_add_string(request, NULL, classifier->output);
        opd_request_end(request);
    }
    opd_request_add_image(request, classifier->input, task->bytes, task->size, NULL, 0);
    opd_status status = opd_client_submit(daemon_client(cli), request, on_reply, task, NULL, error);
    opd_request_free(request);
    task->in_flight = !status;
    classifier->bytes_in_flight += status ? 0 : task->size;
    return status;
}

static void send_more(struct classifier *classifier)
{
    opd_client *client = daemon_client(classifier->cli);
    opd_error error;

    for (struct task *task = classifier->tasks + classifier->printed;
         task < classifier->tasks + classifier->count && !classifier->fatal.status &&
         opd_client_pending(client) < classifier->window &&
         classifier->bytes_in_flight < MOST_BYTES_IN_FLIGHT;
         task++) {
        if (!task->result && !task->in_flight && send_task(classifier, task, &error)) {
            finish(task, "error", json_from_error(error.status, error.message));
        }
    }
}

static void print_result(const struct task *task)
{
    const json_t *error = json_object_get(task->result, "error");

    if (error) {
        (void)fflush(stdout);
        (void)fprintf(stderr, "opctl: %s: %s: %s\n", escaped(task->path), field_text(error, "code"),
                      escaped(field_text(error, "message")));
        return;
    }
    say("%s", task->path);
    FOR_EACH_JSON (class, index, json_object_get(task->result, "classes")) {
        const json_t *score = json_object_get(class, "score");
        const char *label = field_text(class, "label");

        say("%9s  %s", json_is_number(score) ? arena_text("%.4f", json_number_value(score)) : "-",
            label[0] ? label : arena_text("class %s", field_text(class, "index")));
    }
}

static void report_task(struct classifier *classifier, const struct task *task)
{
    classifier->failures += json_object_get(task->result, "error") != NULL;
    if (report_is_json()) {
        json_array_append_new(classifier->results, task->result);
        return;
    }
    progress_clear(&classifier->progress);
    print_result(task);
    json_decref(task->result);
}

static void run_tasks(struct classifier *classifier)
{
    opd_client *client = daemon_client(classifier->cli);

    do {
        send_more(classifier);
        progress_show(&classifier->progress, classifier->printed);
        (void)opd_client_dispatch(client, -1);
        while (classifier->printed < classifier->count &&
               classifier->tasks[classifier->printed].result) {
            report_task(classifier, &classifier->tasks[classifier->printed++]);
        }
    } while (opd_client_pending(client) > 0 ||
             (classifier->printed < classifier->count && !classifier->fatal.status));

    /* After a fatal failure, JSON still accounts for every file. */
    for (size_t i = classifier->printed; i < classifier->count; i++) {
        struct task *task = &classifier->tasks[i];

        if (!task->result && !report_is_json()) {
            classifier->failures++;
            free(task->bytes);
            continue;
        }
        if (!task->result) {
            finish(task, "error",
                   json_from_error(classifier->fatal.status, classifier->fatal.message));
        }
        report_task(classifier, task);
    }
    progress_clear(&classifier->progress);
}

static void print_summary(const struct classifier *classifier, size_t passed_over)
{
    json_auto_t *report = report_new();
    const char *others =
        arena_text("; passed over %s that %s not named .jpg or .png",
                   count_text((int64_t)passed_over, "file"), passed_over == 1 ? "is" : "are");
    opd_status status = classifier->fatal.status ? classifier->fatal.status : OPD_INVALID_ARGUMENT;
    opd_error error;

    opd_error_set(&error, status, "classified %zu of %s in %.1f s%s",
                  classifier->count - classifier->failures,
                  count_text((int64_t)classifier->count, "file"),
                  progress_seconds(&classifier->progress), passed_over ? others : "");
    if (classifier->failures > 0) {
        json_object_set_new(report, "ok", json_false());
        json_object_set_new(report, "error", json_from_error(error.status, error.message));
    }
    json_object_set_new(report, "files", classifier->results);
    json_object_set_new(report, "passed_over", json_integer((json_int_t)passed_over));
    report_json(report);
    report_fini();
    if (!report_is_json() && (classifier->count > 1 || passed_over > 0)) {
        (void)fprintf(stderr, "%s\n", error.message);
    }
    if (classifier->failures > 0) {
        _exit(EXIT_FAILURE);
    }
}

void command_classify(struct cli *cli)
{
    struct image_files images = image_files_find(&cli->operands);
    struct classifier classifier = {.cli = cli, .count = images.paths.count};

    if (classifier.count == 0) {
        fail(OPD_NOT_FOUND, "found no .jpg or .png file in %s", words_text(&cli->operands));
    }
    describe_model(&classifier);
    classifier.tasks = arena_array(classifier.count, sizeof *classifier.tasks);
    for (size_t i = 0; i < classifier.count; i++) {
        classifier.tasks[i] =
            (struct task){.classifier = &classifier, .path = images.paths.items[i]};
    }
    classifier.results = json_array();
    classifier.progress = progress_start(classifier.count);
    run_tasks(&classifier);
    print_summary(&classifier, images.passed_over);
}

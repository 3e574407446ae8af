#include "client/opctl/commands/file_batch.h"

#include "client/opctl/io/image_files.h"
#include "client/opctl/output/progress.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/assign.h"
#include "client/opctl/util/report.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MOST_IN_FLIGHT = 64,
    MOST_BYTES_IN_FLIGHT = 64 << 20,
    PAUSE_US = 50000, /* before a loading model or an overloaded daemon is asked again */
};

struct batch_file {
    struct file_batch *batch;
    const char *path;
    char *bytes; /* kept until it has a result, in case it must go again */
    size_t size;
    bool in_flight;
    double first_sent; /* in the progress's seconds */
    json_t *result;    /* with `error` if it has failed */
};

struct file_batch {
    struct cli *cli;
    const struct file_command *command;
    const char *input;
    size_t most_bytes;

    struct batch_file *files;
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

static void describe_model(struct file_batch *batch, const struct words *paths)
{
    struct cli *cli = batch->cli;
    struct opctl_progress wait = progress_start(0);

    /* A daemon that has just been started is the usual case of a first try. */
    while (is_loading(cli) && has_time(cli, progress_seconds(&wait))) {
        (void)usleep(PAUSE_US);
    }
    json_auto_t *model = daemon_ask(cli, model_request(cli, "describe"));
    json_auto_t *daemon = daemon_ask(cli, opd_request_new("describe"));
    const json_t *limits = json_object_get(daemon, "limits");
    int64_t allowed = field_int(limits, "max_in_flight");

    batch->input = batch->command->prepare(batch->command->context, paths, model);
    batch->most_bytes = (size_t)field_int(limits, "max_message_bytes");
    batch->window = allowed > 0 && allowed < MOST_IN_FLIGHT ? (size_t)allowed : MOST_IN_FLIGHT;
}

/* `error` is NULL for a success. */
static void finish(struct batch_file *file, const opd_error *error)
{
    file->result = json_pack("{s:o}", "file", json_from_text(file->path));
    if (error) {
        json_object_set_new(file->result, "error", json_from_error(error->status, error->message));
    }
    free(file->bytes);
    file->bytes = NULL;
}

static bool will_retry(struct batch_file *file, const opd_error *error)
{
    struct file_batch *batch = file->batch;
    size_t others = opd_client_pending(daemon_client(batch->cli));

    if (error->status != OPD_OVERLOADED ||
        !has_time(batch->cli, progress_seconds(&batch->progress) - file->first_sent)) {
        return false;
    }
    batch->window = others > 0 ? others : 1;
    if (others == 0) {
        (void)usleep(PAUSE_US);
    }
    return true;
}

static void on_reply(void *context, opd_reply *reply, const opd_error *error)
{
    struct batch_file *file = context;

    file->in_flight = false;
    file->batch->bytes_in_flight -= file->size;
    if (reply) {
        const struct file_command *command = file->batch->command;

        finish(file, NULL);
        command->read(command->context, (size_t)(file - file->batch->files), reply, file->result);
        opd_reply_free(reply);
    } else if (!will_retry(file, error)) {
        finish(file, error);
        if (error->status != OPD_INVALID_ARGUMENT && error->status != OPD_TOO_LARGE &&
            error->status != OPD_WORKER_CRASHED) {
            file->batch->fatal = *error;
        }
    }
}

static opd_status send_file(struct file_batch *batch, struct batch_file *file, opd_error *error)
{
    struct cli *cli = batch->cli;

    if (!file->bytes) {
        file->first_sent = progress_seconds(&batch->progress);
        if (image_file_read(file->path, batch->most_bytes, &file->bytes, &file->size, error)) {
            return error->status;
        }
    }
    opd_request *request = batch->command->request(batch->command->context);
    opd_request_add_image(request, batch->input, file->bytes, file->size, NULL, 0);
    opd_status status = opd_client_submit(daemon_client(cli), request, on_reply, file, NULL, error);
    opd_request_free(request);
    file->in_flight = !status;
    batch->bytes_in_flight += status ? 0 : file->size;
    return status;
}

static void send_more(struct file_batch *batch)
{
    opd_client *client = daemon_client(batch->cli);
    opd_error error;

    for (struct batch_file *file = batch->files + batch->printed;
         file < batch->files + batch->count && !batch->fatal.status &&
         opd_client_pending(client) < batch->window &&
         batch->bytes_in_flight < MOST_BYTES_IN_FLIGHT;
         file++) {
        if (!file->result && !file->in_flight && send_file(batch, file, &error)) {
            finish(file, &error);
        }
    }
}

static void print_result(const struct batch_file *file)
{
    const json_t *error = json_object_get(file->result, "error");

    if (error) {
        (void)fflush(stdout);
        (void)fprintf(stderr, "opctl: %s: %s: %s\n", escaped(file->path), field_text(error, "code"),
                      escaped(field_text(error, "message")));
        return;
    }
    say("%s", file->path);
    file->batch->command->print(file->result);
}

void print_scored(const json_t *entry, const char *lead, const char *more)
{
    const json_t *score = json_object_get(entry, "score");
    const char *label = field_text(entry, "label");

    say("%9s  %s%s%s", json_is_number(score) ? arena_text("%.4f", json_number_value(score)) : "-",
        lead, label[0] ? label : arena_text("class %s", field_text(entry, "index")), more);
}

static void report_file(struct file_batch *batch, const struct batch_file *file)
{
    batch->failures += json_object_get(file->result, "error") != NULL;
    if (report_is_json()) {
        json_array_append_new(batch->results, file->result);
        return;
    }
    progress_clear(&batch->progress);
    print_result(file);
    json_decref(file->result);
}

static void run_files(struct file_batch *batch)
{
    opd_client *client = daemon_client(batch->cli);

    do {
        send_more(batch);
        progress_show(&batch->progress, batch->printed);
        (void)opd_client_dispatch(client, -1);
        while (batch->printed < batch->count && batch->files[batch->printed].result) {
            report_file(batch, &batch->files[batch->printed++]);
        }
    } while (opd_client_pending(client) > 0 ||
             (batch->printed < batch->count && !batch->fatal.status));

    /* After a fatal failure, JSON still accounts for every file. */
    for (size_t i = batch->printed; i < batch->count; i++) {
        struct batch_file *file = &batch->files[i];

        if (!file->result && !report_is_json()) {
            batch->failures++;
            free(file->bytes);
            continue;
        }
        if (!file->result) {
            finish(file, &batch->fatal);
        }
        report_file(batch, file);
    }
    progress_clear(&batch->progress);
}

static void print_summary(const struct file_batch *batch, size_t passed_over)
{
    json_auto_t *report = report_new();
    const char *others =
        arena_text("; passed over %s that %s not named .jpg or .png",
                   count_text((int64_t)passed_over, "file"), passed_over == 1 ? "is" : "are");
    opd_status status = batch->fatal.status ? batch->fatal.status : OPD_INVALID_ARGUMENT;
    opd_error error;

    opd_error_set(&error, status, "%s %zu of %s in %.1f s%s", batch->command->verb,
                  batch->count - batch->failures, count_text((int64_t)batch->count, "file"),
                  progress_seconds(&batch->progress), passed_over ? others : "");
    if (batch->failures > 0) {
        json_object_set_new(report, "ok", json_false());
        json_object_set_new(report, "error", json_from_error(error.status, error.message));
    }
    json_object_set_new(report, "files", batch->results);
    json_object_set_new(report, "passed_over", json_integer((json_int_t)passed_over));
    report_json(report);
    report_fini();
    if (!report_is_json() && (batch->count > 1 || passed_over > 0)) {
        (void)fprintf(stderr, "%s\n", error.message);
    }
    if (batch->failures > 0) {
        _exit(EXIT_FAILURE);
    }
}

void file_batch_run(struct cli *cli, const struct file_command *command)
{
    struct image_files images = image_files_find(&cli->operands);
    struct file_batch batch = {.cli = cli, .command = command, .count = images.paths.count};

    if (batch.count == 0) {
        fail(OPD_NOT_FOUND, "found no .jpg or .png file in %s", words_text(&cli->operands));
    }
    describe_model(&batch, &images.paths);
    batch.files = arena_array(batch.count, sizeof *batch.files);
    for (size_t i = 0; i < batch.count; i++) {
        batch.files[i] = (struct batch_file){.batch = &batch, .path = images.paths.items[i]};
    }
    batch.results = json_array();
    batch.progress = progress_start(batch.count);
    run_files(&batch);
    print_summary(&batch, images.passed_over);
}

void fail_without_images(const struct cli *cli)
{
    fail(OPD_INVALID_ARGUMENT,
         "model \"%s\" takes tensors and no images; an [input] section in %s.ini says how to "
         "make its input from an image",
         cli->subject, cli->subject);
}

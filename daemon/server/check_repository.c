#include "daemon/server/check_repository.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/server/server.h"
#include "proto/util/folder.h"
#include "proto/util/text.h"

/* Names and errors come from files, so they are escaped. */
__attribute__((format(printf, 1, 2))) static void print_line(const char *format, ...)
{
    char text[2 * PATH_MAX];
    char escaped[sizeof text];
    va_list arguments;

    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text_escape(escaped, sizeof escaped, text, strlen(text));
    (void)puts(escaped);
}

static bool asks_for_gpu(const struct triton_config *triton)
{
    FOR_EACH_FIELD (group, triton->fields, "instance_group") {
        if (strcmp(triton_text(group->fields, "kind"), "KIND_GPU") == 0) {
            return true;
        }
    }
    return false;
}

static void print_differences(const struct config *config, const struct served_model *model)
{
    const struct settings *settings = &model->settings;
    const struct triton_config *triton = settings->triton ? settings->triton : &triton_defaults;
    const char *name = triton_text(triton->fields, "name");

    if (name[0] && strcmp(name, model->name) != 0) {
        print_line("  It goes by its folder's name, where Triton refuses the name \"%s\".", name);
    }
    if (model_next_version(model) && !textproto_find(triton->fields, "version_policy")) {
        print_line("  Its older versions stay available, where Triton serves only the latest.");
    }
    if (asks_for_gpu(triton) && config->gpus.count == 0) {
        print_line("  It asks for a GPU, but runs on the CPU without --gpu.");
    }
    if (triton->ports.max_batch_size > 0 && !model->interface.batchable &&
        model->interface.why_not) {
        print_line("  Its requests are not merged into batches: %s.", model->interface.why_not);
    }
    if (triton->ports.max_batch_size < 0 && textproto_find(triton->fields, "model_warmup")) {
        print_line("  Its model_warmup is passed over, since it has no max_batch_size.");
    }
    if (triton->passed_over.text[0]) {
        print_line("  These only tune Triton, and are passed over: %s.", triton->passed_over.text);
    }
}

static void report(const struct models *models, void *faults)
{
    for (const struct served_model *highest = TAILQ_FIRST(&models->all); highest;
         highest = model_next_name(highest)) {
        FOR_EACH_VERSION (model, highest) {
            bool serves = model->state == MODEL_READY;

            print_line(
                "%s, version %" PRId64 ": %s%s", model->name, model->version,
                serves ? "will serve" : "will not serve: ", serves ? "" : model->error.message);
        }
        if (models_serve(models, highest->name)) {
            print_differences(models->config, highest);
        } else {
            *(size_t *)faults += highest->at_start;
        }
    }
}

size_t check_repository(const struct config *config)
{
    const char *parent = getenv("TMPDIR");
    struct config trial = *config;
    char state[PATH_MAX];
    size_t faults = 0;

    (void)snprintf(state, sizeof state, "%s/opd-check-XXXXXX", parent ? parent : P_tmpdir);
    if (!mkdtemp(state)) {
        log_error("cannot make %s to try the models in: %s", state, strerror(errno));
        return 1;
    }
    /* A remote worker may be busy with the daemon that runs already. */
    trial.remote_workers.count = 0;
    trial.workers = config->workers > 0 || config->gpus.count == 0;
    trial.state_folder = state;
    trial.watch = false;
    trial.explicit_load = false;
    trial.load_models.count = 0;
    trial.log_level = config->log_level == OPD_LOG_DEBUG ? OPD_LOG_DEBUG : OPD_LOG_ERROR;
    log_init("opd", trial.log_level);
    bool ran = server_try(&trial, report, &faults);
    tree_remove(state);
    return faults + !ran;
}

/* infer and run-op: one request from .npy files or images. */
#include "client/opctl/commands/commands.h"

#include "client/opctl/commands/infer_outputs.h"
#include "client/opctl/io/files.h"
#include "client/opctl/io/inputs.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"

#include <stdlib.h>
#include <string.h>

enum {
    TOP_K_WITH_LABELS = 5,
};

static void run_and_report(struct cli *cli, opd_request *request)
{
    opd_reply *reply = daemon_call(cli, request);

    outputs_report(cli, reply);
    opd_reply_free(reply);
    opd_request_free(request);
}

static void add_count(opd_request *request, const char *key, const struct options *options,
                      enum option_id id, int64_t fallback)
{
    int64_t count = option_int(options, id, fallback, 1, INT32_MAX);

    if (count > 0) {
        opd_request_add_int(request, key, count);
    }
}

void command_infer(struct cli *cli)
{
    struct opctl_inputs inputs = inputs_for_model(cli, MISSING_FAILS);
    opd_request *request = inputs_request(&inputs, cli, "infer");

    add_count(request, "top_k", cli->options, OPTION_TOP_K,
              option_is_set(cli->options, OPTION_LABELS) ? TOP_K_WITH_LABELS : 0);
    run_and_report(cli, request);
}

/* A number if it reads as one, and else text. Quotes make it text in any case. */
static void add_scalar(opd_request *request, const char *key, const char *text)
{
    size_t length = strlen(text);
    char *integer_end;
    char *real_end;
    int64_t integer = strtoll(text, &integer_end, 10);
    double real = strtod(text, &real_end);

    if (length > 0 && *integer_end == '\0' && (double)integer == real) {
        opd_request_add_int(request, key, integer);
    } else if (length > 0 && *real_end == '\0') {
        opd_request_add_double(request, key, real);
    } else if (length >= 2 && text[0] == '"' && text[length - 1] == '"') {
        opd_request_add_string(request, key, arena_text("%.*s", (int)length - 2, text + 1));
    } else {
        opd_request_add_string(request, key, text);
    }
}

static void add_attribute(opd_request *request, const char *word)
{
    char *name = arena_text("%s", word);
    char *value = strchr(name, '=');

    if (!value || value == name || (value[1] == '[' && word[strlen(word) - 1] != ']')) {
        fail_usage("--attr is \"%s\"; expected NAME=VALUE, such as axis=1 or strides=[2,2]", word);
    }
    *value++ = '\0';
    if (value[0] == '@') {
        opd_tensor tensor = file_load_tensor(value + 1);

        opd_request_add_tensor(request, name, &tensor);
    } else if (value[0] == '[') {
        char *rest;

        opd_request_begin_list(request, name);
        for (char *item = strtok_r(value, "[, ]", &rest); item;
             item = strtok_r(NULL, "[, ]", &rest)) {
            add_scalar(request, NULL, item);
        }
        opd_request_end(request);
    } else {
        add_scalar(request, name, value);
    }
}

void command_run_op(struct cli *cli)
{
    const struct options *options = cli->options;
    const struct words *attributes = &options->values[OPTION_ATTR];
    struct opctl_inputs inputs = inputs_for_operator(cli);
    opd_request *request = opd_request_new("run_op");

    opd_request_add_string(request, "op", cli->subject);
    opd_request_add_string(request, "domain", option_text(options, OPTION_DOMAIN));
    opd_request_add_string(request, "plugin", option_text(options, OPTION_PLUGIN));
    add_count(request, "opset", options, OPTION_OPSET, 0);
    add_count(request, "num_outputs", options, OPTION_NUM_OUTPUTS, 0);
    add_run_options(cli, request);

    opd_request_begin_list(request, "inputs");
    for (size_t i = 0; i < inputs.names.count; i++) {
        const opd_tensor *tensor = &inputs.items[i].tensor;

        opd_request_add_tensor(request, NULL, tensor->dtype == OPD_DTYPE_NONE ? NULL : tensor);
    }
    opd_request_end(request);

    opd_request_begin_map(request, "attrs");
    for (size_t i = 0; i < attributes->count; i++) {
        add_attribute(request, attributes->items[i]);
    }
    opd_request_end(request);
    run_and_report(cli, request);
}

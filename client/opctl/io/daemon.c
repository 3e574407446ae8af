#include "client/opctl/io/daemon.h"

#include "client/opctl/io/files.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"
#include "client/opctl/util/timing.h"

#include <stdlib.h>

enum {
    DEFAULT_WARMUP = 3,
};

opd_request *model_request(const struct cli *cli, const char *method)
{
    opd_request *request = opd_request_new(method);
    int64_t version = option_int(cli->options, OPTION_MODEL_VERSION, 0, 1, INT64_MAX);

    opd_request_add_string(request, "model", cli->subject);
    if (version > 0) {
        opd_request_add_int(request, "version", version);
    }
    return request;
}

void add_queue_options(const struct cli *cli, opd_request *request)
{
    const struct options *options = cli->options;

    opd_request_add_string(request, "device", option_text(options, OPTION_DEVICE));
    opd_request_add_int(request, "priority",
                        option_int(options, OPTION_PRIORITY, 0, INT32_MIN, INT32_MAX));
    if (option_is_set(options, OPTION_TIMEOUT) && option_timeout_ms(options) > 0) {
        opd_request_add_int(request, "timeout_ms", option_timeout_ms(options));
    }
}

void add_run_options(const struct cli *cli, opd_request *request)
{
    const struct options *options = cli->options;
    const struct words *selected = &options->values[OPTION_SELECT];

    opd_request_add_string(request, "format", option_text(options, OPTION_OUTPUT_FORMAT));
    opd_request_add_bool(request, "strict", option_is_set(options, OPTION_STRICT));
    add_queue_options(cli, request);
    if (selected->count > 0) {
        opd_request_begin_list(request, "outputs");
        for (size_t i = 0; i < selected->count; i++) {
            opd_request_add_string(request, NULL, selected->items[i]);
        }
        opd_request_end(request);
    }
}

opd_client *daemon_client(struct cli *cli)
{
    const char *token_file = option_text(cli->options, OPTION_TOKEN_FILE);
    opd_error error;

    if (cli->client) {
        return cli->client;
    }
    fail_unless_ok(opd_client_new(&cli->client, option_text(cli->options, OPTION_URL), &error),
                   &error, NULL);
    opd_client_set_timeout(cli->client, option_timeout_ms(cli->options));
    if (token_file) {
        fail_unless_ok(opd_client_set_token(cli->client, file_load_token(token_file), &error),
                       &error, token_file);
    }
    return cli->client;
}

static bool is_given(const struct cli *cli, enum option_id option, const char *variable)
{
    const char *value = getenv(variable);

    return option_is_set(cli->options, option) || (value && value[0] != '\0');
}

static const char *how_to_start(const struct cli *cli)
{
    if (is_given(cli, OPTION_URL, "OPD_URL")) {
        return arena_text("start one with: opd --listen %s --models DIR",
                          opd_client_url(cli->client));
    }
    return "start one with: opd --models DIR (or name a running one with --url or OPD_URL)";
}

opd_reply *daemon_call(struct cli *cli, const opd_request *request)
{
    opd_reply *reply;
    opd_error error;

    opd_status status = opd_client_call(daemon_client(cli), request, &reply, &error);
    if (status == OPD_UNAVAILABLE && !opd_client_is_connected(cli->client)) {
        fail(status, "%s; %s", error.message, how_to_start(cli));
    }
    if (status == OPD_PERMISSION_DENIED && opd_client_is_connected(cli->client) &&
        !is_given(cli, OPTION_TOKEN_FILE, "OPD_TOKEN")) {
        fail(status, "%s; opctl takes a token from --token-file or OPD_TOKEN", error.message);
    }
    if (status == OPD_INVALID_ARGUMENT && cli->hint) {
        fail(status, "%s; %s", error.message, cli->hint);
    }
    fail_unless_ok(status, &error, NULL);
    return reply;
}

json_t *daemon_ask(struct cli *cli, opd_request *request)
{
    json_t *json = json_from_reply(daemon_call(cli, request));

    opd_request_free(request);
    return json;
}

json_t *daemon_try(struct cli *cli, const char *method, opd_error *error)
{
    opd_request *request = opd_request_new(method);
    opd_reply *reply;

    error->status = opd_client_call(cli->client, request, &reply, error);
    opd_request_free(request);
    return reply ? json_from_reply(reply) : NULL;
}

const opd_item *reply_info(const opd_reply *reply, const char *key)
{
    return opd_item_find(opd_item_find(opd_reply_root(reply), "info"), key);
}

void warm_up(struct cli *cli, const opd_request *request)
{
    int64_t runs = option_int(cli->options, OPTION_WARMUP, DEFAULT_WARMUP, 0, MOST_RUNS);

    for (int64_t run = 0; run < runs; run++) {
        opd_reply_free(daemon_call(cli, request));
    }
}

#include "client/opctl/session.h"

#include "client/opctl/files.h"
#include "client/opctl/report.h"
#include "client/opctl/scratch.h"

#include <stdlib.h>
#include <string.h>

void session_fini(struct session *session)
{
    opd_client_free(session->client);
}

opd_request *session_model_request(const struct session *session, const char *method)
{
    opd_request *request = opd_request_new(method);
    int64_t version = option_int(session->options, OPTION_MODEL_VERSION, 0, 1, INT64_MAX);

    opd_request_add_string(request, "model", session->subject);
    if (version > 0) {
        opd_request_add_int(request, "version", version);
    }
    return request;
}

void session_add_run_options(const struct session *session, opd_request *request)
{
    const struct options *options = session->options;
    const struct words *selected = &options->values[OPTION_SELECT];

    opd_request_add_string(request, "format", option_text(options, OPTION_OUTPUT_FORMAT));
    opd_request_add_string(request, "device", option_text(options, OPTION_DEVICE));
    opd_request_add_bool(request, "strict", option_is_set(options, OPTION_STRICT));
    opd_request_add_int(request, "priority",
                        option_int(options, OPTION_PRIORITY, 0, INT32_MIN, INT32_MAX));
    if (option_is_set(options, OPTION_TIMEOUT) && option_timeout_ms(options) > 0) {
        opd_request_add_int(request, "timeout_ms", option_timeout_ms(options));
    }
    if (selected->count > 0) {
        opd_request_begin_list(request, "outputs");
        for (size_t i = 0; i < selected->count; i++) {
            opd_request_add_string(request, NULL, selected->items[i]);
        }
        opd_request_end(request);
    }
}

opd_client *session_client(struct session *session)
{
    const char *token_file = option_text(session->options, OPTION_TOKEN_FILE);
    opd_error error;

    if (session->client) {
        return session->client;
    }
    fail_unless_ok(
        opd_client_new(&session->client, option_text(session->options, OPTION_URL), &error), &error,
        NULL);
    opd_client_set_timeout(session->client, option_timeout_ms(session->options));
    if (token_file) {
        fail_unless_ok(opd_client_set_token(session->client, file_load_token(token_file), &error),
                       &error, token_file);
    }
    return session->client;
}

static bool is_given(const struct session *session, enum option_id option, const char *variable)
{
    const char *value = getenv(variable);

    return option_is_set(session->options, option) || (value && value[0] != '\0');
}

static const char *how_to_start(const struct session *session)
{
    if (is_given(session, OPTION_URL, "OPD_URL")) {
        return scratch_text("start one with: opd --listen %s --models DIR",
                            opd_client_url(session->client));
    }
    return "start one with: opd --models DIR (or name a running one with --url or OPD_URL)";
}

opd_reply *session_call(struct session *session, const opd_request *request)
{
    opd_reply *reply;
    opd_error error;

    opd_status status = opd_client_call(session_client(session), request, &reply, &error);
    if (status == OPD_UNAVAILABLE && !opd_client_is_connected(session->client)) {
        fail(status, "%s; %s", error.message, how_to_start(session));
    }
    if (status == OPD_PERMISSION_DENIED && opd_client_is_connected(session->client) &&
        !is_given(session, OPTION_TOKEN_FILE, "OPD_TOKEN")) {
        fail(status, "%s; opctl takes a token from --token-file or OPD_TOKEN", error.message);
    }
    if (status == OPD_INVALID_ARGUMENT && session->advice) {
        fail(status, "%s; %s", error.message, session->advice);
    }
    fail_unless_ok(status, &error, NULL);
    return reply;
}

json_t *session_ask(struct session *session, opd_request *request)
{
    opd_reply *reply = session_call(session, request);
    json_t *json = json_from_item(opd_reply_root(reply));

    opd_reply_free(reply);
    opd_request_free(request);
    return json;
}

/* The model repository extension: the index, load and unload. */
#include "daemon/server/core/list.h"
#include "daemon/server/frontends/http/json_reader.h"
#include "daemon/server/frontends/http/route_handlers.h"

#define ONLY_FROM_FOLDER "opd takes a model's files and settings from its models folder only"

/* The body is optional. Release *root whatever the result. */
static opd_status read_body(const struct http_exchange *exchange, json_t **root, opd_error *error)
{
    struct http_span body = {exchange->body.data, exchange->body.size};

    *root = NULL;
    if (body.size > LIGHT_TEXT) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "the body has %zu bytes, and this route reads %d; " ONLY_FROM_FOLDER,
                        body.size, LIGHT_TEXT);
    }
    return body.size > 0 ? envelope_parse(body, root, error) : OPD_OK;
}

/* Version 0 is left out, and stands for all. */
static void pack_entry(struct pack *pack, const char *name, int64_t version, const char *state,
                       const char *reason)
{
    pack_map(pack, NULL);
    pack_string(pack, "name", name);
    if (version > 0) {
        pack_version(pack, "version", version);
    }
    pack_string(pack, "state", state);
    pack_string(pack, "reason", reason);
    pack_end(pack);
}

static void pack_listed(const struct http_exchange *exchange, struct pack *pack,
                        struct served_model *model)
{
    static const char *const states[] = {
        [MODEL_LOADING] = "LOADING",
        [MODEL_READY] = "READY",
        [MODEL_FAILED] = "UNAVAILABLE",
    };
    const struct served_model *newest = model_newest(model);
    opd_error reason = newest->state == MODEL_FAILED ? newest->error : (opd_error){0};

    api_redact(exchange->api, &exchange->peer->caller, exchange->token, &reason);
    pack_entry(pack, model->name, model->version, states[model->state], reason.message);
}

struct index {
    const struct models *models;
    struct pack *pack;
};

static void pack_unloaded(void *context, const char *name, int64_t version)
{
    const struct index *index = context;

    if (!models_get(index->models, name, version)) {
        pack_entry(index->pack, name, version, "UNAVAILABLE", "unloaded");
    }
}

opd_status serve_index(struct http_exchange *exchange, opd_error *error)
{
    const struct models *models = exchange->api->models;
    json_auto_t *root = NULL;
    struct json_reader reader = {read_body(exchange, &root, error), error};
    bool only_ready = read_flag(&reader, root, "ready", false);
    struct pack pack;

    if (reader.status != OPD_OK) {
        return reader.status;
    }
    pack_init(&pack);
    pack_array(&pack, NULL);
    FOR_EACH_IN_TAILQ (model, &models->all, link) {
        if (!only_ready || model->state == MODEL_READY) {
            pack_listed(exchange, &pack, model);
        }
    }
    if (!only_ready) {
        unloaded_each(&models->unloaded, pack_unloaded, &(struct index){models, &pack});
    }
    pack_end(&pack);
    return exchange_send_document(exchange, &pack, error);
}

static opd_status after_change(struct http_exchange *exchange, opd_error *error)
{
    return exchange_work(exchange, false, exchange_read_reply, exchange_send, error);
}

static opd_status change(struct http_exchange *exchange, const char *method, opd_error *error)
{
    json_auto_t *root = NULL;
    struct json_reader reader = {read_body(exchange, &root, error), error};
    json_t *parameters = read_object(&reader, root, "parameters");

    for (void *at = json_object_iter(parameters); at; at = json_object_iter_next(parameters, at)) {
        const char *key = json_object_iter_key(at);

        if (strcmp(key, "config") == 0 || strncmp(key, "file:", strlen("file:")) == 0) {
            reader_fail(&reader, OPD_UNSUPPORTED, "%.200s: " ONLY_FROM_FOLDER, key);
        }
    }
    return reader.status ? reader.status
                         : exchange_call_method(exchange, method, after_change, error);
}

opd_status serve_load(struct http_exchange *exchange, opd_error *error)
{
    return change(exchange, "load", error);
}

opd_status serve_unload(struct http_exchange *exchange, opd_error *error)
{
    return change(exchange, "unload", error);
}

/* The model repository extension: the index, load and unload. */
#include "daemon/server/http/envelope.h"
#include "daemon/server/http/exchange.h"
#include "daemon/server/server.h"

#define ONLY_FROM_FOLDER "opd takes a model's files and settings from its models folder only"

/* The body is optional. Release *root whatever the result. */
static opd_status read_body(const struct exchange *exchange, json_t **root, opd_error *error)
{
    struct span body = {exchange->body.data, exchange->body.size};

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

static void pack_listed(struct pack *pack, struct model *model)
{
    static const char *const states[] = {
        [MODEL_LOADING] = "LOADING",
        [MODEL_READY] = "READY",
        [MODEL_FAILED] = "UNAVAILABLE",
    };
    const struct model *newest = model_newest(model);

    pack_entry(pack, model->name, model->version, states[model->state],
               newest->state == MODEL_FAILED ? newest->error.message : "");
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

void serve_index(struct exchange *exchange)
{
    const struct models *models = &exchange->server->models;
    json_auto_t *root = NULL;
    struct reader reader = {read_body(exchange, &root, &exchange->error), &exchange->error};
    bool only_ready = read_flag(&reader, root, "ready", false);
    struct pack pack;

    if (reader.status != OPD_OK) {
        exchange_fail(exchange, reader.error);
        return;
    }
    pack_init(&pack);
    pack_array(&pack, NULL);
    for (struct model *model = TAILQ_FIRST(&models->all); model; model = TAILQ_NEXT(model, link)) {
        if (!only_ready || model->state == MODEL_READY) {
            pack_listed(&pack, model);
        }
    }
    if (!only_ready) {
        holds_each(&models->holds, pack_unloaded, &(struct index){models, &pack});
    }
    pack_end(&pack);
    exchange_send_document(exchange, &pack);
}

static void after_change(struct exchange *exchange)
{
    exchange_work(exchange, false, exchange_read_reply, exchange_send);
}

static void change(struct exchange *exchange, const char *method)
{
    json_auto_t *root = NULL;
    struct reader reader = {read_body(exchange, &root, &exchange->error), &exchange->error};
    json_t *parameters = read_object(&reader, root, "parameters");

    for (void *at = json_object_iter(parameters); at; at = json_object_iter_next(parameters, at)) {
        const char *key = json_object_iter_key(at);

        if (strcmp(key, "config") == 0 || strncmp(key, "file:", strlen("file:")) == 0) {
            reader_fail(&reader, OPD_UNSUPPORTED, "%.200s: " ONLY_FROM_FOLDER, key);
        }
    }
    if (reader.status == OPD_OK) {
        exchange_call_method(exchange, method, after_change);
    } else {
        exchange_fail(exchange, reader.error);
    }
}

void serve_load(struct exchange *exchange)
{
    change(exchange, "load");
}

void serve_unload(struct exchange *exchange)
{
    change(exchange, "unload");
}

/* The model repository extension: the index, load and unload. */
#include "daemon/server/frontends/http/json_envelope.h"
#include "daemon/server/frontends/http/route_handlers.h"
#include "daemon/server/frontends/oip/documents.h"

/* The body is optional. Release *root whatever the result. */
static opd_status read_body(const struct http_exchange *exchange, json_t **root, opd_error *error)
{
    struct byte_span body = {exchange->body.data, exchange->body.size};

    *root = NULL;
    if (body.size > LIGHT_TEXT) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "the body has %zu bytes, and this route reads %d; " ONLY_FROM_FOLDER,
                        body.size, LIGHT_TEXT);
    }
    return body.size > 0 ? envelope_parse(body, root, error) : OPD_OK;
}

opd_status serve_index(struct http_exchange *exchange, opd_error *error)
{
    json_auto_t *root = NULL;
    struct json_reader reader = {read_body(exchange, &root, error), error};
    struct document_query query = {
        .api = exchange->api,
        .caller = &exchange->peer->caller,
        .token = exchange->token,
        .only_ready = read_flag(&reader, root, "ready", false),
    };
    struct pack pack;

    if (reader.status != OPD_OK) {
        return reader.status;
    }
    pack_init(&pack);
    pack_array(&pack, NULL);
    document_index(&query, &pack);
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
        if (repository_check_parameter(json_object_iter_key(at), error) != OPD_OK) {
            return error->status;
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

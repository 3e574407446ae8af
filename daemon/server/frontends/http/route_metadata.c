/* What the daemon and its models are, and what they have served. */
#include "daemon/server/api/metrics.h"
#include "daemon/server/frontends/http/route_handlers.h"
#include "daemon/server/frontends/oip/documents.h"

static opd_status send_document(struct http_exchange *exchange, document_writer *write,
                                opd_error *error)
{
    struct document_query query = {
        .api = exchange->api, .model = exchange->target.model, .version = exchange->target.version};
    struct pack pack;

    pack_init(&pack);
    pack_map(&pack, NULL);
    if (write(&query, &pack, error) != OPD_OK) {
        pack_fini(&pack);
        return error->status;
    }
    pack_end(&pack);
    return exchange_send_document(exchange, &pack, error);
}

opd_status serve_server_metadata(struct http_exchange *exchange, opd_error *error)
{
    return send_document(exchange, document_server, error);
}

opd_status serve_metadata(struct http_exchange *exchange, opd_error *error)
{
    return send_document(exchange, document_metadata, error);
}

opd_status serve_config(struct http_exchange *exchange, opd_error *error)
{
    return send_document(exchange, document_config, error);
}

/* It is no document of the protocol's, and has the native keys. */
static opd_status write_description(const struct document_query *query, struct pack *pack,
                                    opd_error *error)
{
    struct served_model *model = NULL;

    if (models_find(query->api->models, query->model, query->version, &model, error)) {
        return error->status;
    }
    pack_string(pack, "name", model->name);
    pack_int(pack, "version", model->version);
    pack_bool(pack, "resident", model_is_resident(model));
    interface_pack(&model->interface, pack);
    interface_pack_labels(&model->interface, pack);
    return OPD_OK;
}

opd_status serve_description(struct http_exchange *exchange, opd_error *error)
{
    return send_document(exchange, write_description, error);
}

opd_status serve_statistics(struct http_exchange *exchange, opd_error *error)
{
    return send_document(exchange, document_statistics, error);
}

opd_status serve_metrics(struct http_exchange *exchange, opd_error *error)
{
    struct http_response *response = &exchange->response;

    if (metrics_write(exchange->api, exchange->peer->http->only_metrics, &response->heap,
                      &response->whole.size, error)) {
        return error->status;
    }
    response->whole.data = response->heap;
    response->type = "text/plain; version=0.0.4; charset=utf-8";
    return exchange_send(exchange, error);
}

/* The probes. The protocol says "no" with a 4xx status, and clients read nothing else. */
#include "daemon/server/frontends/http/route_handlers.h"

#include <inttypes.h>

static opd_status send_yes(struct http_exchange *exchange, const char *name, const char *key,
                           opd_error *error)
{
    struct pack pack;

    pack_init(&pack);
    pack_map(&pack, NULL);
    if (name) {
        pack_string(&pack, "name", name);
    }
    pack_bool(&pack, key, true);
    pack_end(&pack);
    return exchange_send_document(exchange, &pack, error);
}

/* That the loop answers is all that a restart could mend. */
opd_status serve_live(struct http_exchange *exchange, opd_error *error)
{
    return send_yes(exchange, NULL, "live", error);
}

/* Unlike `health`, this overlooks a cool-down. Any client can cause one, on every daemon behind a
 * proxy, and the proxy would then drop their other models too. */
opd_status serve_ready(struct http_exchange *exchange, opd_error *error)
{
    struct model_summary health = api_health(exchange->api);

    if (health.all_warm) {
        return send_yes(exchange, NULL, "ready", error);
    }
    exchange->error_code = MHD_HTTP_BAD_REQUEST;
    return OPD_FAIL(error, OPD_UNAVAILABLE,
                    "the daemon is %s; models loading: %" PRId64 ", failed: %" PRId64,
                    api_phase(exchange->api) > PHASE_SERVING ? "stopping" : "not ready",
                    health.loading, health.failed);
}

opd_status serve_model_ready(struct http_exchange *exchange, opd_error *error)
{
    const struct http_target *target = &exchange->target;
    struct served_model *model = NULL;
    opd_status status =
        models_find(exchange->api->models, target->model, target->version, &model, error);

    if (status == OPD_OK) {
        return send_yes(exchange, model->name, "ready", error);
    }
    exchange->error_code = status == OPD_NOT_FOUND ? 0 : MHD_HTTP_BAD_REQUEST;
    return status;
}

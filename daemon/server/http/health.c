/* The probes. The protocol says "no" with a 4xx status, and clients read nothing else. */
#include "daemon/server/http/exchange.h"
#include "daemon/server/server.h"
#include "proto/unpack.h"

static void send_yes(struct exchange *exchange, const char *name, const char *key)
{
    struct pack pack;

    pack_init(&pack);
    pack_map(&pack, NULL);
    if (name) {
        pack_string(&pack, "name", name);
    }
    pack_bool(&pack, key, true);
    pack_end(&pack);
    exchange_send_document(exchange, &pack);
}

/* That the loop answers is all that a restart could mend. */
void serve_live(struct exchange *exchange)
{
    send_yes(exchange, NULL, "live");
}

/* Unlike `health`, this overlooks a cool-down. Any client can cause one, on every daemon behind a
 * proxy, and the proxy would then drop their other models too. */
static void after_health(struct exchange *exchange)
{
    const struct server *server = exchange->server;
    const msgpack_object *health = &exchange->unpacked.data;
    opd_error *error = &exchange->error;

    if (exchange_read_reply(exchange, error) != OPD_OK) {
        exchange_fail(exchange, error);
    } else if (models_census(&server->models).all_warm && !server->leaving &&
               supervisor_has_worker(&server->supervisor)) {
        send_yes(exchange, NULL, "ready");
    } else {
        opd_error_set(error, OPD_UNAVAILABLE, "the daemon is %s; models loading: %s, failed: %s",
                      server->leaving ? "stopping" : "not ready",
                      object_text(unpack_find(health, "loading")).text,
                      object_text(unpack_find(health, "failed")).text);
        exchange_fail_with(exchange, MHD_HTTP_BAD_REQUEST, error);
    }
}

void serve_ready(struct exchange *exchange)
{
    exchange_call_method(exchange, "health", after_health);
}

void serve_model_ready(struct exchange *exchange)
{
    const struct target *target = &exchange->target;
    struct model *model = NULL;
    opd_status status = models_find(&exchange->server->models, target->model, target->version,
                                    &model, &exchange->error);

    if (status == OPD_OK) {
        send_yes(exchange, model->name, "ready");
    } else {
        exchange_fail_with(exchange, status == OPD_NOT_FOUND ? 0 : MHD_HTTP_BAD_REQUEST,
                           &exchange->error);
    }
}

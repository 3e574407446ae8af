#include "daemon/server/frontends/grpc/frontend.h"

#include <jansson.h>

#include "daemon/base/log.h"
#include "daemon/server/frontends/grpc/connection.h"

static struct frontend_addresses addresses(const struct config *config)
{
    return (struct frontend_addresses){"grpc", &config->grpc, config->grpc != NULL, false};
}

static opd_status check(const struct config *config, opd_error *error)
{
    return certificate_check(config->grpc_cert, config->grpc_key, error);
}

/* Not sooner than the listeners close, or a client that is sent away could come straight back. */
static void before_sleep(uv_prepare_t *prepare)
{
    struct grpc *grpc = prepare->data;

    if (api_phase(grpc->base.api) >= PHASE_DRAINING) {
        (void)uv_prepare_stop(prepare);
        grpc_connections_retire(grpc);
    }
}

static opd_status start(struct frontend *frontend, opd_error *error)
{
    const struct config *config = frontend->api->config;
    struct grpc *grpc = (struct grpc *)frontend;

    if (!config->grpc) {
        return OPD_OK;
    }
    if (certificate_load(&grpc->certificate, config->grpc_cert, config->grpc_key, error)) {
        return error->status;
    }
    (void)uv_timer_init(frontend->api->loop, &grpc->watches);
    (void)uv_prepare_init(frontend->api->loop, &grpc->before_sleep);
    grpc->watches.data = grpc;
    grpc->before_sleep.data = grpc;
    grpc->started = true;
    (void)uv_prepare_start(&grpc->before_sleep, before_sleep);
    json_object_seed(0); /* before the pool's threads race to do it */
    frontend->owner = (struct listener_owner){grpc->certificate ? "grpcs://" : "grpc://",
                                              grpc_accept, .context = grpc};
    if (listener_open_tcp(frontend->listeners, config->grpc, &frontend->owner, error)) {
        return config_error_at(config, &config->grpc, NULL, error);
    }
    return OPD_OK;
}

static void reload(struct frontend *frontend)
{
    const struct config *config = frontend->api->config;
    struct grpc *grpc = (struct grpc *)frontend;
    opd_error error;

    if (grpc->started &&
        certificate_load(&grpc->certificate, config->grpc_cert, config->grpc_key, &error)) {
        log_error("%s; the certificate stays as it was", error.message);
    }
}

/* Each connection ends by itself once it is retired. */
static bool is_idle(struct frontend *frontend)
{
    return LIST_EMPTY(&((struct grpc *)frontend)->connections);
}

static void close_all(struct frontend *frontend, const opd_error *error)
{
    struct grpc *grpc = (struct grpc *)frontend;

    if (grpc->started) {
        grpc->started = false;
        grpc_connections_close(grpc, error);
        uv_close((uv_handle_t *)&grpc->watches, NULL);
        uv_close((uv_handle_t *)&grpc->before_sleep, NULL);
        certificate_release(grpc->certificate);
    }
}

const struct frontend_methods grpc_frontend = {
    .size = sizeof(struct grpc),
    .addresses = addresses,
    .start = start,
    .close = close_all,
    .check = check,
    .reload = reload,
    .is_idle = is_idle,
};

#include "daemon/server/server.h"

#include <signal.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/calls/admission.h"
#include "proto/channel.h"
#include "proto/text.h"

enum {
    EXIT_GRACE_MS = 10000,       /* for an idle worker to exit by itself */
    DELIVERY_CHECK_NS = 5000000, /* of the last replies, which raises no event */
};

size_t server_memory_left(const struct server *server)
{
    size_t used = server->requests.used + server->replies.used;

    return size_max(server->config->max_memory_bytes, used) - used;
}

opd_status server_memory_refusal(const struct server *server, opd_error *error)
{
    return OPD_FAIL(error, OPD_OVERLOADED,
                    "requests and replies fill the budget of %zu bytes (--max-memory-bytes); retry "
                    "later",
                    server->config->max_memory_bytes);
}

static void on_exit_grace(uv_timer_t *timer)
{
    supervisor_kill(&((struct server *)timer->data)->supervisor);
}

/* The loop ends once the workers are reaped; the server's own handles do not hold it. */
static void close_all(struct server *server)
{
    opd_error error;

    if (server->phase == SERVER_CLOSING) {
        return;
    }
    server->phase = SERVER_CLOSING;
    server->leaving = true;
    opd_error_set(&error, OPD_UNAVAILABLE, "the daemon is stopping");
    listeners_close(&server->listeners);
    connections_close(&server->connections, &error);
    http_close(&server->http, &error);
    supervisor_stop(&server->supervisor);
    (void)uv_timer_start(&server->stop, on_exit_grace, EXIT_GRACE_MS, 0);
}

void server_abort(struct server *server)
{
    server->failed = true;
    close_all(server);
}

static void on_stop_timeout(uv_timer_t *timer)
{
    struct server *server = timer->data;
    size_t left = server->open_calls + server->connections.unsent;

    if (left > 0) {
        log_warning("%zu requests did not finish in time (--stop-timeout-ms)", left);
    } else {
        log_warning("clients did not take their last replies in time (--stop-timeout-ms)");
    }
    close_all(server);
}

static void on_stop_delay(uv_timer_t *timer)
{
    struct server *server = timer->data;

    server->phase = SERVER_DRAINING;
    listeners_close(&server->listeners);
    (void)uv_timer_start(&server->stop, on_stop_timeout, server->config->stop_timeout_ms, 0);
}

static void reload(struct server *server)
{
    opd_error error;

    service_reloading(&server->service);
    if (access_load(&server->access, server->config, &error)) {
        log_error("%s; the tokens stay as they were", error.message);
    }
    http_reload(server);
    server_reload(server);
}

static void on_signal(uv_signal_t *signal, int number)
{
    struct server *server = signal->data;

    if (number == SIGHUP) {
        reload(server);
        return;
    }
    if (server->leaving) {
        close_all(server);
        supervisor_kill(&server->supervisor);
        return;
    }
    log_info("stopping");
    server->leaving = true;
    (void)uv_timer_start(&server->stop, on_stop_delay, server->config->stop_delay_ms, 0);
}

static void before_sleep(uv_prepare_t *prepare)
{
    struct server *server = prepare->data;
    int64_t now_ns = clock_ns();

    server->batcher.hurries = server->phase != SERVER_SERVING;
    supervisor_dispatch(&server->supervisor);
    service_update(server);
    alarm_set(&server->batch_delay, batcher_wake_ns(&server->batcher, now_ns));
    sweeper_check(&server->sweeper);
    if (server->phase != SERVER_DRAINING || server->open_calls + server->connections.unsent > 0 ||
        !http_is_idle(&server->http)) {
        return;
    }
    if (connections_dismiss(&server->connections)) {
        close_all(server);
    } else {
        alarm_set(&server->batch_delay, now_ns + DELIVERY_CHECK_NS);
    }
}

static void adopt(struct server *server, void *handle)
{
    ((uv_handle_t *)handle)->data = server;
    uv_unref(handle);
}

static opd_status start_handles(struct server *server, opd_error *error)
{
    static const int numbers[] = {SIGTERM, SIGINT, SIGHUP};

    (void)uv_prepare_init(&server->loop, &server->before_sleep);
    (void)uv_timer_init(&server->loop, &server->stop);
    adopt(server, &server->before_sleep);
    adopt(server, &server->stop);
    int result = uv_prepare_start(&server->before_sleep, before_sleep);
    result = result ? result : alarm_init(&server->batch_delay, &server->loop);
    for (size_t i = 0; result == 0 && i < COUNT_OF(numbers); i++) {
        result = uv_signal_init(&server->loop, &server->signals[i]);
        if (result == 0) {
            adopt(server, &server->signals[i]);
            result = uv_signal_start(&server->signals[i], on_signal, numbers[i]);
        }
    }
    return result == 0 ? OPD_OK : OPD_FAIL(error, OPD_UNAVAILABLE, "%s", uv_strerror(result));
}

static opd_status open_regions(struct server *server, opd_error *error)
{
    const struct config *config = server->config;
    /* Address space beyond the budget allows for gaps, and for the replies that may overdraw it. */
    size_t size = 2 * config->max_memory_bytes +
                  config_worker_count(config) * CONFIG_MAX_BATCH * CHANNEL_MIN_REPLY_CAPACITY;

    opd_status status = region_init(&server->requests, "opd-requests", size, false, error);
    status = status ? status : region_init(&server->replies, "opd-replies", size, true, error);
    if (status != OPD_OK) {
        error_append(error, "; --max-memory-bytes sets how much is needed");
        return status;
    }
    sweeper_init(&server->sweeper, server);
    return OPD_OK;
}

static opd_status start(struct server *server, opd_error *error)
{
    const struct config *config = server->config;
    opd_status status = start_handles(server, error);

    status = status ? status : access_load(&server->access, config, error);
    status = status ? status : service_start(server, error);
    if (status == OPD_OK && config->listen.count == 0 && SLIST_EMPTY(&server->listeners)) {
        status = listener_open(server, NULL, error);
    }
    for (size_t i = 0; status == OPD_OK && i < config->listen.count; i++) {
        if (listener_open(server, config->listen.items[i], error)) {
            return config_blame(config, &config->listen.items[i], NULL, error);
        }
    }
    if (status == OPD_OK && config->http) {
        status = http_start(server, error);
        if (!status && listener_open_tcp(server, config->http, &server->http.front_end, error)) {
            return config_blame(config, &config->http, NULL, error);
        }
    }
    if (status == OPD_OK && state_init(&server->state, config->state_folder, error)) {
        return config_blame(config, &config->state_folder, NULL, error);
    }
    status = status ? status : open_regions(server, error);
    status = status ? status : lifecycle_start(&server->lifecycle, server, error);
    return status ? status : supervisor_start(&server->supervisor, server, error);
}

static void close_handle(uv_handle_t *handle, void *unused)
{
    (void)unused;
    if (!uv_is_closing(handle)) {
        uv_close(handle, NULL);
    }
}

bool server_run(const struct config *config)
{
    struct server server = {.config = config, .started_ns = clock_ns()};
    opd_error error;

    int result = uv_loop_init(&server.loop);
    if (result != 0) {
        log_error("cannot start the event loop: %s", uv_strerror(result));
        return false;
    }
    seats_init(&server.seats, config->max_connections);
    batcher_init(&server.batcher);
    models_init(&server.models, config, &server.batcher);
    queue_init(&server.operators.queue, &server.batcher);
    lane_configure(&server.operators, config, NULL, false);
    server.operators.counters = &server.models.ledger.run_op;
    if (start(&server, &error) != OPD_OK) {
        log_error("%s", error.message);
        server_abort(&server);
    }
    (void)uv_run(&server.loop, UV_RUN_DEFAULT);

    /* While the signals are still caught, so that one more cannot leave files behind. */
    state_fini(&server.state);
    uv_walk(&server.loop, close_handle, NULL);
    (void)uv_run(&server.loop, UV_RUN_DEFAULT);
    (void)uv_loop_close(&server.loop);
    alarm_fini(&server.batch_delay);
    supervisor_fini(&server.supervisor);
    lifecycle_fini(&server.lifecycle);
    models_fini(&server.models);
    region_fini(&server.requests);
    region_fini(&server.replies);
    access_fini(&server.access);
    service_fini(&server.service);
    return !server.failed;
}

#include "daemon/server/server.h"

#include <signal.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/api/methods.h"
#include "daemon/server/core/alarm.h"
#include "daemon/server/core/page_release.h"
#include "daemon/server/secret_watch.h"
#include "daemon/server/systemd.h"
#include "daemon/server/workers/supervisor.h"

enum {
    EXIT_GRACE_MS = 10000,       /* for an idle worker to exit by itself */
    DELIVERY_CHECK_NS = 5000000, /* of the last replies, which raises no event */
};

struct server {
    const struct config *config;
    uv_loop_t loop;
    bool failed;
    server_report *report; /* set for a trial */
    void *context;
    bool reported;

    struct access access;
    struct state_folder state;
    struct redaction redaction;
    struct memory_budget memory;
    struct page_release page_release;
    struct scheduler scheduler;
    struct models models;
    struct supervisor supervisor;
    struct api api;
    struct connection_limit connection_limit;
    struct listeners listeners;
    struct frontend_list frontends;
    struct secret_watch secrets;
    struct systemd systemd;

    uv_prepare_t before_sleep;
    struct alarm alarm;
    uv_timer_t stop;
    uv_signal_t signals[3];
};

static void on_exit_grace(uv_timer_t *timer)
{
    supervisor_kill(&((struct server *)timer->data)->supervisor);
}

/* The loop ends once the workers are reaped; the server's own handles do not hold it. */
static void close_all(struct server *server)
{
    opd_error error;

    if (server->scheduler.phase == PHASE_CLOSING) {
        return;
    }
    server->scheduler.phase = PHASE_CLOSING;
    opd_error_set(&error, OPD_UNAVAILABLE, "the daemon is stopping");
    uv_unref((uv_handle_t *)&server->before_sleep);
    listeners_close(&server->listeners);
    frontends_close(&server->frontends, &error);
    supervisor_stop(&server->supervisor);
    (void)uv_timer_start(&server->stop, on_exit_grace, EXIT_GRACE_MS, 0);
}

static void fail(struct server *server, const opd_error *error)
{
    if (error) {
        log_error("%s", error->message);
    }
    server->failed = true;
    close_all(server);
}

static size_t unfinished(const struct server *server)
{
    return server->scheduler.open_calls + frontends_unsent(&server->frontends);
}

static void on_stop_timeout(uv_timer_t *timer)
{
    struct server *server = timer->data;
    size_t left = unfinished(server);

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

    server->scheduler.phase = PHASE_DRAINING;
    server->scheduler.batcher.skips_delays = true;
    listeners_close(&server->listeners);
    (void)uv_timer_start(&server->stop, on_stop_timeout, server->config->stop_timeout_ms, 0);
}

static void on_signal(uv_signal_t *signal, int number)
{
    struct server *server = signal->data;

    if (number == SIGHUP && !server->report) {
        systemd_reloading(&server->systemd);
        secrets_reload(&server->secrets);
        api_reload(&server->api);
        return;
    }
    if (server->scheduler.phase > PHASE_SERVING) {
        close_all(server);
        supervisor_kill(&server->supervisor);
        return;
    }
    log_info("stopping");
    server->scheduler.phase = PHASE_LEAVING;
    (void)uv_timer_start(&server->stop, on_stop_delay, server->config->stop_delay_ms, 0);
}

static void before_sleep(uv_prepare_t *prepare)
{
    struct server *server = prepare->data;
    int64_t now_ns = clock_ns();
    opd_error error;

    if (server->scheduler.phase < PHASE_CLOSING &&
        supervisor_dispatch(&server->supervisor, &error)) {
        fail(server, &error);
    }
    if (!server->report) {
        systemd_update(&server->systemd);
    } else if (server->scheduler.phase == PHASE_SERVING &&
               models_summary(&server->models).loading == 0) {
        server->report(&server->models, server->context);
        server->reported = true;
        close_all(server);
    }
    if (server->listeners.failed) {
        fail(server, NULL);
    }
    alarm_set(&server->alarm, batcher_wake_ns(&server->scheduler.batcher, now_ns));
    page_release_check(&server->page_release);
    if (server->scheduler.phase != PHASE_DRAINING || unfinished(server) > 0 ||
        !frontends_are_idle(&server->frontends)) {
        return;
    }
    if (frontends_drain(&server->frontends)) {
        close_all(server);
    } else {
        alarm_set(&server->alarm, now_ns + DELIVERY_CHECK_NS);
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
    if (server->report) {
        uv_ref((uv_handle_t *)&server->before_sleep); /* no listener holds a trial's loop */
    }
    int result = uv_prepare_start(&server->before_sleep, before_sleep);
    for (size_t i = 0; result == 0 && i < COUNT_OF(numbers); i++) {
        result = uv_signal_init(&server->loop, &server->signals[i]);
        if (result == 0) {
            adopt(server, &server->signals[i]);
            result = uv_signal_start(&server->signals[i], on_signal, numbers[i]);
        }
    }
    return result == 0 ? alarm_init(&server->alarm, &server->loop, error)
                       : OPD_FAIL(error, OPD_UNAVAILABLE, "%s", uv_strerror(result));
}

/* Gives each part what it needs of the others. None of it can fail. */
static void connect_parts(struct server *server)
{
    const struct config *config = server->config;
    uv_loop_t *loop = &server->loop;

    server->scheduler = (struct scheduler){
        .config = config, .loop = loop, .memory = &server->memory, .redaction = &server->redaction};
    scheduler_init(&server->scheduler);
    models_init(&server->models, &server->scheduler);
    connection_limit_init(&server->connection_limit, config->max_connections);
    server->api = (struct api){
        .config = config,
        .loop = loop,
        .access = &server->access,
        .memory = &server->memory,
        .models = &server->models,
        .scheduler = &server->scheduler,
        .supervisor = &server->supervisor,
        .connections = &server->connection_limit.taken,
        .started_ns = clock_ns(),
    };
    server->listeners = (struct listeners){.config = config, .loop = loop};
    server->secrets = (struct secret_watch){
        .config = config, .access = &server->access, .frontends = &server->frontends};
    server->systemd = (struct systemd){
        .api = &server->api, .listeners = &server->listeners, .frontends = &server->frontends};
}

static opd_status open_to_clients(struct server *server, opd_error *error)
{
    struct frontend shared = {
        .api = &server->api, .limit = &server->connection_limit, .listeners = &server->listeners};

    if (secrets_watch(&server->secrets, &server->loop, error) ||
        access_load(&server->access, server->config, error) ||
        systemd_start(&server->systemd, error)) {
        return error->status;
    }
    return frontends_start(&server->frontends, &shared, error);
}

static opd_status start(struct server *server, opd_error *error)
{
    const struct config *config = server->config;

    if (start_handles(server, error) || (!server->report && open_to_clients(server, error))) {
        return error->status;
    }
    if (state_init(&server->state, config->state_folder, error)) {
        return config_error_at(config, &config->state_folder, NULL, error);
    }
    redaction_init(&server->redaction, config, &server->state);
    if (budget_init(&server->memory, config, error) ||
        api_start(&server->api, &server->state, error)) {
        return error->status;
    }
    page_release_init(&server->page_release, &server->memory, &server->loop);
    return supervisor_start(&server->supervisor, &server->models, &server->state,
                            &api_supervisor_events, &server->api, error);
}

static void close_handle(uv_handle_t *handle, void *unused)
{
    (void)unused;
    if (!uv_is_closing(handle)) {
        uv_close(handle, NULL);
    }
}

static bool run(const struct config *config, server_report *report, void *context)
{
    struct server server = {.config = config, .report = report, .context = context};
    opd_error error;

    int result = uv_loop_init(&server.loop);
    if (result != 0) {
        log_error("cannot start the event loop: %s", uv_strerror(result));
        return false;
    }
    connect_parts(&server);
    if (start(&server, &error) != OPD_OK) {
        fail(&server, &error);
    }
    (void)uv_run(&server.loop, UV_RUN_DEFAULT);

    /* While the signals are still caught, so that one more cannot leave files behind. */
    state_fini(&server.state);
    uv_walk(&server.loop, close_handle, NULL);
    (void)uv_run(&server.loop, UV_RUN_DEFAULT);
    (void)uv_loop_close(&server.loop);
    alarm_fini(&server.alarm);
    frontends_free(&server.frontends);
    api_fini(&server.api);
    supervisor_fini(&server.supervisor);
    models_fini(&server.models);
    scheduler_fini(&server.scheduler);
    budget_fini(&server.memory);
    access_fini(&server.access);
    return !server.failed && (!report || server.reported);
}

bool server_run(const struct config *config)
{
    return run(config, NULL, NULL);
}

bool server_try(const struct config *config, server_report *report, void *context)
{
    return run(config, report, context);
}

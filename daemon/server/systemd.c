#include "daemon/server/service.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/models/lifecycle.h"
#include "daemon/server/server.h"
#include "proto/text.h"

enum {
    TICK_MS = 1000,
    TICKS_PER_WATCHDOG = 4,
    EXTENSION_US = 30000000, /* workers' own time limits bound a start, a reload and a stop */
    LONGEST_HOLD_MS = 5000,  /* nng's clients wait 10 s for a greeting */
};

static int64_t age_ms(const struct server *server)
{
    return (clock_ns() - server->started_ns) / NS_PER_MS;
}

static void accept_inherited(struct server *server)
{
    opd_error error;

    if (listeners_start_inherited(&server->listeners, &error)) {
        log_error("cannot listen on a socket from systemd: %s", error.message);
        server_abort(server);
    }
}

/* A daemon at its limit of connections turns the probe away, and is no less alive for that. */
static bool answers(struct server *server)
{
    struct endpoint endpoint;

    return !listeners_native_endpoint(&server->listeners, &endpoint) ||
           probe_step(&server->service.probe, &endpoint) ||
           server->seats.taken >= server->seats.limit;
}

static void report_status(struct server *server)
{
    struct service *service = &server->service;
    struct census census = models_census(&server->models);
    char status[sizeof service->status];

    (void)snprintf(status, sizeof status, "Models: %" PRId64 " loading, %" PRId64 " failed",
                   census.loading, census.failed);
    if (strcmp(status, service->status) != 0) {
        memcpy(service->status, status, sizeof status);
        (void)sd_notifyf(0, "STATUS=%s", status);
    }
}

static void on_tick(uv_timer_t *timer)
{
    struct server *server = timer->data;
    enum service_state state = server->service.state;

    if (state == SERVICE_STARTING && age_ms(server) >= LONGEST_HOLD_MS) {
        accept_inherited(server);
    }
    if (state != SERVICE_READY) {
        (void)sd_notifyf(0, "EXTEND_TIMEOUT_USEC=%d", EXTENSION_US);
    }
    if (state != SERVICE_STARTING && sd_watchdog_enabled(0, NULL) > 0 && answers(server)) {
        (void)sd_notify(0, "WATCHDOG=1");
    }
    report_status(server);
}

opd_status service_start(struct server *server, opd_error *error)
{
    struct service *service = &server->service;
    int count = sd_listen_fds(true);
    uint64_t watchdog_us;
    uint64_t tick_ms = TICK_MS;

    for (int descriptor = SD_LISTEN_FDS_START; descriptor < SD_LISTEN_FDS_START + count;
         descriptor++) {
        opd_status status =
            sd_is_socket(descriptor, AF_UNSPEC, SOCK_STREAM, true) > 0
                ? listener_inherit(server, descriptor, error)
                : OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected ListenStream= and Accept=no");
        if (status != OPD_OK) {
            return error_prefix(error, "cannot use a socket from systemd: ");
        }
    }
    if (sd_watchdog_enabled(0, &watchdog_us) > 0) {
        tick_ms = size_min(tick_ms, 1 + watchdog_us / 1000 / TICKS_PER_WATCHDOG);
    }
    if (sd_notify(0, "STATUS=Starting") > 0 || count > 0) {
        (void)uv_timer_init(&server->loop, &service->tick);
        service->tick.data = server;
        /* It also keeps the loop alive while the only listeners wait. */
        (void)uv_timer_start(&service->tick, on_tick, tick_ms, tick_ms);
    }
    return OPD_OK;
}

void service_fini(struct service *service)
{
    probe_fini(&service->probe);
}

void service_reloading(struct service *service)
{
    if (service->state == SERVICE_READY) {
        service->state = SERVICE_RELOADING;
        (void)sd_notifyf(0, "RELOADING=1\nMONOTONIC_USEC=%" PRId64, clock_ns() / 1000);
    }
}

char **service_child_environment(void)
{
    size_t count = 0;

    while (environ[count]) {
        count++;
    }
    char **kept = calloc(count + 1, sizeof *kept);
    for (size_t from = 0, to = 0; kept && from < count; from++) {
        if (strstr(environ[from], "NOTIFY_SOCKET=") != environ[from]) {
            kept[to++] = environ[from];
        }
    }
    return kept;
}

static bool expects_local_worker(const struct supervisor *supervisor)
{
    for (size_t i = 0; i < supervisor->count; i++) {
        const struct worker *worker = supervisor->workers[i];

        if (worker->kind != WORKER_REMOTE && worker_is_expected(worker)) {
            return true;
        }
    }
    return false;
}

/* Workers that are remote or cannot start may stay away for good, and nothing loads without one. */
static bool has_settled(const struct server *server)
{
    return server_settled(server) ||
           (!expects_local_worker(&server->supervisor) &&
            !supervisor_has_worker(&server->supervisor) && age_ms(server) >= LONGEST_HOLD_MS);
}

void service_update(struct server *server)
{
    struct service *service = &server->service;

    if (server->leaving && service->state != SERVICE_STOPPING) {
        service->state = SERVICE_STOPPING;
        (void)sd_notify(0, "STOPPING=1");
        if (service->tick.data) {
            uv_unref((uv_handle_t *)&service->tick);
        }
    } else if ((service->state == SERVICE_STARTING || service->state == SERVICE_RELOADING) &&
               has_settled(server)) {
        service->state = SERVICE_READY;
        /* Clients that came during a restart have waited for this, and find their models warm. */
        accept_inherited(server);
        report_status(server);
        (void)sd_notify(0, "READY=1");
    }
}

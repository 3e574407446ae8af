#include "daemon/server/systemd.h"

#include <inttypes.h>
#include <string.h>
#include <systemd/sd-daemon.h>

#include "daemon/base/clock.h"
#include "daemon/base/size.h"
#include "daemon/server/workers/supervisor.h"
#include "proto/util/text.h"

enum {
    TICK_MS = 1000,
    TICKS_PER_WATCHDOG = 4,
    EXTENSION_US = 30000000, /* workers' own time limits bound a start, a reload and a stop */
    LONGEST_HOLD_MS = 5000,  /* nng's clients wait 10 s for a handshake */
};

static int64_t age_ms(const struct systemd *systemd)
{
    return (clock_ns() - systemd->api->started_ns) / NS_PER_MS;
}

static void report_status(struct systemd *systemd)
{
    struct model_summary summary = models_summary(systemd->api->models);
    char status[sizeof systemd->status];

    (void)snprintf(status, sizeof status, "Models: %" PRId64 " loading, %" PRId64 " failed",
                   summary.loading, summary.failed);
    if (strcmp(status, systemd->status) != 0) {
        memcpy(systemd->status, status, sizeof status);
        (void)sd_notifyf(0, "STATUS=%s", status);
    }
}

static void on_tick(uv_timer_t *timer)
{
    struct systemd *systemd = timer->data;
    enum systemd_state state = systemd->state;

    if (state == SYSTEMD_STARTING && age_ms(systemd) >= LONGEST_HOLD_MS) {
        listeners_start_inherited(systemd->listeners);
    }
    if (state != SYSTEMD_READY) {
        (void)sd_notifyf(0, "EXTEND_TIMEOUT_USEC=%d", EXTENSION_US);
    }
    if (state != SYSTEMD_STARTING && sd_watchdog_enabled(0, NULL) > 0 &&
        frontends_answer(systemd->frontends)) {
        (void)sd_notify(0, "WATCHDOG=1");
    }
    report_status(systemd);
}

opd_status systemd_start(struct systemd *systemd, opd_error *error)
{
    int count = sd_listen_fds(true);
    uint64_t watchdog_us;
    uint64_t tick_ms = TICK_MS;

    for (int descriptor = SD_LISTEN_FDS_START; descriptor < SD_LISTEN_FDS_START + count;
         descriptor++) {
        opd_status status =
            sd_is_socket(descriptor, AF_UNSPEC, SOCK_STREAM, true) > 0
                ? listener_inherit(systemd->listeners, descriptor, error)
                : OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected ListenStream= and Accept=no");
        if (status != OPD_OK) {
            return error_prefix(error, "cannot use a socket from systemd: ");
        }
    }
    if (sd_watchdog_enabled(0, &watchdog_us) > 0) {
        tick_ms = size_min(tick_ms, 1 + watchdog_us / 1000 / TICKS_PER_WATCHDOG);
    }
    if (sd_notify(0, "STATUS=Starting") > 0 || count > 0) {
        (void)uv_timer_init(systemd->api->loop, &systemd->tick);
        systemd->tick.data = systemd;
        /* It also keeps the loop alive while the only listeners wait. */
        (void)uv_timer_start(&systemd->tick, on_tick, tick_ms, tick_ms);
    }
    return OPD_OK;
}

void systemd_reloading(struct systemd *systemd)
{
    if (systemd->state == SYSTEMD_READY) {
        systemd->state = SYSTEMD_RELOADING;
        (void)sd_notifyf(0, "RELOADING=1\nMONOTONIC_USEC=%" PRId64, clock_ns() / 1000);
    }
}

/* Workers that are remote or cannot start may stay away for good, and nothing loads without one. */
static bool has_settled(const struct systemd *systemd)
{
    const struct worker_pool *pool = &systemd->api->supervisor->pool;

    return api_is_settled(systemd->api) ||
           (!worker_pool_expects_local(pool) && !worker_pool_has_worker(pool) &&
            age_ms(systemd) >= LONGEST_HOLD_MS);
}

void systemd_update(struct systemd *systemd)
{
    if (api_phase(systemd->api) > PHASE_SERVING && systemd->state != SYSTEMD_STOPPING) {
        systemd->state = SYSTEMD_STOPPING;
        (void)sd_notify(0, "STOPPING=1");
        if (systemd->tick.data) {
            uv_unref((uv_handle_t *)&systemd->tick);
        }
    } else if ((systemd->state == SYSTEMD_STARTING || systemd->state == SYSTEMD_RELOADING) &&
               has_settled(systemd)) {
        systemd->state = SYSTEMD_READY;
        /* Clients that came during a restart have waited for this, and find their models warm. */
        listeners_start_inherited(systemd->listeners);
        report_status(systemd);
        (void)sd_notify(0, "READY=1");
    }
}

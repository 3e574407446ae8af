#include "daemon/server/calls/sweeper.h"

#include "daemon/base/clock.h"
#include "daemon/base/size.h"
#include "daemon/server/server.h"

enum {
    SWEEP_NS = 500000, /* in each turn of the loop */
    LINGER_MS = 1000,
    TRIM_DELAY_MS = 2000, /* after the last big request or reply */
    WARM_SHARE = 32,      /* of the budget, for each region */
};

void sweeper_init(struct sweeper *sweeper, struct server *server)
{
    size_t share = size_align(server->config->max_memory_bytes / WARM_SHARE, REGION_CHUNK);
    void *handles[] = {&sweeper->sweep, &sweeper->linger, &sweeper->trim};

    sweeper->server = server;
    server->requests.warm = size_min(REGION_WARM, share);
    server->replies.warm = server->requests.warm;
    (void)uv_idle_init(&server->loop, &sweeper->sweep);
    (void)uv_timer_init(&server->loop, &sweeper->linger);
    (void)uv_timer_init(&server->loop, &sweeper->trim);
    for (size_t i = 0; i < COUNT_OF(handles); i++) {
        uv_handle_set_data(handles[i], sweeper);
        uv_unref(handles[i]);
    }
}

/* The rest is for what arrives before the sweep has caught up. */
static bool is_pressed(const struct server *server)
{
    return region_footprint(&server->requests) + region_footprint(&server->replies) >
           server->config->max_memory_bytes / 8 * 7;
}

static void on_sweep(uv_idle_t *idle)
{
    struct sweeper *sweeper = idle->data;
    struct server *server = sweeper->server;
    int64_t end_ns = clock_ns() + SWEEP_NS;

    while (clock_ns() < end_ns) {
        if (!(sweeper->thorough || is_pressed(server)) ||
            !(region_sweep(&server->replies) || region_sweep(&server->requests))) {
            sweeper->thorough = false;
            (void)uv_idle_stop(idle);
            return;
        }
    }
}

static void on_linger(uv_timer_t *timer)
{
    struct sweeper *sweeper = timer->data;

    sweeper->thorough = true;
    (void)uv_idle_start(&sweeper->sweep, on_sweep);
}

static void on_trim(uv_timer_t *timer)
{
    struct sweeper *sweeper = timer->data;

    region_trim(&sweeper->server->requests);
    region_trim(&sweeper->server->replies);
    on_linger(timer);
}

void sweeper_check(struct sweeper *sweeper)
{
    struct server *server = sweeper->server;

    if (!server) {
        return;
    }
    if (server->requests.untrimmed || server->replies.untrimmed) {
        server->requests.untrimmed = false;
        server->replies.untrimmed = false;
        (void)uv_timer_start(&sweeper->trim, on_trim, TRIM_DELAY_MS, 0);
    }
    if (server->requests.dirty_end + server->replies.dirty_end == 0) {
        return;
    }
    if (is_pressed(server)) {
        (void)uv_idle_start(&sweeper->sweep, on_sweep);
    }
    if (!uv_is_active((uv_handle_t *)&sweeper->linger)) {
        (void)uv_timer_start(&sweeper->linger, on_linger, LINGER_MS, 0);
    }
}

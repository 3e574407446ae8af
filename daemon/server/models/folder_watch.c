#include "daemon/server/models/folder_watch.h"

#include "daemon/base/clock.h"
#include "daemon/base/size.h"

enum {
    PERIOD_MS = 400,
    REST_FACTOR = 20, /* a slow folder is read for at most this part of the time */
    LONGEST_PERIOD_MS = 10000,
    RESTING_PERIOD_MS = 60000, /* for what raises no event, such as a new mount */
};

static void on_timer(uv_timer_t *timer)
{
    watch_demand(timer->data);
}

static void wake_after(struct folder_watch *watch, size_t delay_ms)
{
    watch->changed = true;
    if (watch->resting) {
        watch->resting = false;
        (void)uv_timer_start(&watch->timer, on_timer, delay_ms, 0);
    }
}

void watch_wake(struct folder_watch *watch)
{
    wake_after(watch, PERIOD_MS);
}

/* A new folder is soon watched, since inotify misses the writers that come before that. */
void watch_read_events(struct folder_watch *watch)
{
    if (watch->events.fd >= 0 && fs_events_read(&watch->events) && watch->follows) {
        wake_after(watch, PERIOD_MS / REST_FACTOR);
    }
}

static void on_events(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    watch_read_events(poll->data);
}

static void await_next(struct folder_watch *watch, bool waits)
{
    size_t rest_ms = (size_t)(clock_ns() - watch->started_ns) / NS_PER_MS * REST_FACTOR;
    size_t period_ms = size_min(size_max(rest_ms, PERIOD_MS), LONGEST_PERIOD_MS);
    bool may_miss = watch->follows && watch->last.files.watches.partial;

    watch->events.overflowed &= waits || watch->changed;
    watch->resting = !waits && !watch->changed && !may_miss;
    if (!watch->resting || watch->follows) {
        (void)uv_timer_start(&watch->timer, on_timer,
                             watch->resting ? RESTING_PERIOD_MS : period_ms, 0);
    }
}

static void begin_scan(struct folder_watch *watch)
{
    (void)uv_timer_stop(&watch->timer);
    watch->running = true;
    watch->demanded = false;
    watch->changed = false;
    watch->resting = false;
    watch->started_ns = clock_ns();
    watch->prepare(watch, &watch->listing);
}

/* On a thread of libuv's pool. */
static void read_folder(uv_work_t *work)
{
    struct folder_watch *watch = work->data;

    listing_read(&watch->listing, watch->folder);
}

static void end_scan(uv_work_t *work, int status)
{
    struct folder_watch *watch = work->data;
    struct folder_scan scan = {watch->started_ns, &watch->listing, &watch->last, &watch->events};

    (void)status;
    watch_read_events(watch);
    bool waits = !watch->report(watch, &scan);
    listing_fini(&watch->last, &watch->listing);
    watch->last = watch->listing;
    listing_init(&watch->listing, watch->events.fd);
    watch->running = false;
    await_next(watch, waits);
    if (watch->demanded) {
        watch_demand(watch);
    }
}

void watch_demand(struct folder_watch *watch)
{
    watch->demanded = true;
    if (!watch->running) {
        begin_scan(watch);
        (void)uv_queue_work(watch->timer.loop, &watch->work, read_folder, end_scan);
    }
}

void watch_start(struct folder_watch *watch, uv_loop_t *loop)
{
    fs_events_init(&watch->events);
    if (watch->events.fd >= 0 && uv_poll_init(loop, &watch->poll, watch->events.fd) == 0) {
        watch->poll.data = watch;
        uv_unref((uv_handle_t *)&watch->poll);
        (void)uv_poll_start(&watch->poll, UV_READABLE, on_events);
    } else {
        fs_events_fini(&watch->events);
        watch->events.fd = -1;
    }
    (void)uv_timer_init(loop, &watch->timer);
    uv_unref((uv_handle_t *)&watch->timer);
    watch->timer.data = watch;
    watch->work.data = watch;
    listing_init(&watch->last, watch->events.fd);
    listing_init(&watch->listing, watch->events.fd);
    begin_scan(watch);
    read_folder(&watch->work);
    end_scan(&watch->work, 0);
}

void watch_fini(struct folder_watch *watch)
{
    if (watch->folder) {
        listing_fini(&watch->last, NULL);
        fs_events_fini(&watch->events);
    }
}

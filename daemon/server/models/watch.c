#include "daemon/server/models/watch.h"

#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"

enum {
    PERIOD_MS = 400,
    REST_FACTOR = 20, /* a slow folder is read for at most this part of the time */
    LONGEST_PERIOD_MS = 10000,
    RESTING_PERIOD_MS = 60000, /* for what trips no wire, such as a new mount */
    WIRED = 1,                 /* the calm at which the wire is laid */
    RESTED = 3,                /* and that at which its files have been the same in three scans */
    TOLD = 1, /* the age at which a warning is logged; what lasts less was being copied */
};

static void begin(struct folder_watch *watch);

void listing_warn(const struct listing *listing, const char *name)
{
    for (size_t i = 0; i < listing->warning_count; i++) {
        if (!name || strcmp(name, listing->warnings[i].name) == 0) {
            log_warning("%s", listing->warnings[i].text);
        }
    }
}

static void log_news(struct listing *listing, const struct listing *before)
{
    if (listing->error.status != OPD_OK && before->error.status == OPD_OK) {
        log_warning("%s; the models stay as they are", listing->error.message);
    }
    for (size_t i = 0; i < listing->warning_count; i++) {
        struct warning *warning = &listing->warnings[i];

        for (size_t j = 0; j < before->warning_count && warning->age == 0; j++) {
            if (strcmp(warning->text, before->warnings[j].text) == 0) {
                warning->age = before->warnings[j].age < TOLD ? TOLD : TOLD + 1;
            }
        }
        if (warning->age == TOLD) {
            log_warning("%s", warning->text);
        }
    }
}

static void on_timer(uv_timer_t *timer)
{
    struct folder_watch *watch = timer->data;

    watch->due = true;
    begin(watch);
}

static void on_tripped(uv_poll_t *poll, int status, int events)
{
    struct folder_watch *watch = poll->data;

    (void)status;
    (void)events;
    on_timer(&watch->timer);
}

/* Before the scan, so that a change is seen by the one or the other. */
static void tend_wire(struct folder_watch *watch)
{
    watch->calm = tripwire_reset(&watch->wire) ? 0 : watch->calm + (watch->calm < RESTED);
    if (watch->calm == WIRED) {
        tripwire_clear(&watch->wire);
        tripwire_cover(&watch->wire, watch->folder, LISTING_DEPTH);
        for (const struct tracked *file = watch->listing.files; file; file = file->next) {
            tripwire_cover(&watch->wire, file->path, 0);
        }
    }
}

static void await_next(struct folder_watch *watch, size_t period_ms)
{
    bool rests = watch->calm == RESTED && watch->wire.whole && watch->wired &&
                 uv_poll_start(&watch->poll, UV_READABLE, on_tripped) == 0;

    watch->calm = rests ? 0 : watch->calm;
    (void)uv_timer_start(&watch->timer, on_timer, rests ? RESTING_PERIOD_MS : period_ms, 0);
}

/* On a thread of libuv's pool. */
static void read_folder(uv_work_t *work)
{
    struct folder_watch *watch = work->data;

    if (watch->periodic && watch->wired) {
        tend_wire(watch);
    }
    listing_read(&watch->listing, watch->folder);
}

static void on_read(uv_work_t *work, int status)
{
    struct folder_watch *watch = work->data;
    struct scan scan = {watch->started_ns, &watch->listing,
                        watch->periodic ? &watch->before : NULL};
    size_t rest_ms = (size_t)(clock_ns() - watch->started_ns) / NS_PER_MS * REST_FACTOR;

    (void)status;
    if (!watch->report(watch, &scan)) {
        watch->calm = 0;
    }
    if (watch->periodic) {
        log_news(&watch->listing, &watch->before);
        listing_fini(&watch->before);
        watch->before = watch->listing;
        watch->listing = (struct listing){0};
        await_next(watch, size_min(size_max(rest_ms, PERIOD_MS), LONGEST_PERIOD_MS));
    }
    listing_fini(&watch->listing);
    watch->running = false;
    begin(watch);
}

static void begin(struct folder_watch *watch)
{
    if (watch->running || !(watch->due || watch->demanded)) {
        return;
    }
    /* Any scan ends a rest, since it may bring models with files of their own. */
    if (watch->wired && uv_is_active((uv_handle_t *)&watch->poll)) {
        (void)uv_poll_stop(&watch->poll);
        (void)uv_timer_stop(&watch->timer);
        watch->due = true;
    }
    watch->running = true;
    watch->periodic = watch->due;
    watch->due = false;
    watch->demanded = false;
    watch->started_ns = clock_ns();
    watch->prepare(watch, &watch->listing);
    (void)uv_queue_work(watch->timer.loop, &watch->work, read_folder, on_read);
}

void watch_demand(struct folder_watch *watch)
{
    watch->demanded = true;
    begin(watch);
}

void watch_start(struct folder_watch *watch, uv_loop_t *loop, struct listing *first, bool periodic)
{
    watch->before = *first;
    *first = (struct listing){0};
    listing_warn(&watch->before, NULL);
    for (size_t i = 0; i < watch->before.warning_count; i++) {
        watch->before.warnings[i].age = TOLD;
    }
    (void)uv_timer_init(loop, &watch->timer);
    uv_unref((uv_handle_t *)&watch->timer);
    watch->timer.data = watch;
    watch->work.data = watch;
    if (!periodic) {
        return;
    }
    (void)uv_timer_start(&watch->timer, on_timer, PERIOD_MS, 0);
    tripwire_init(&watch->wire);
    watch->wired = watch->wire.fd >= 0 && uv_poll_init(loop, &watch->poll, watch->wire.fd) == 0;
    if (!watch->wired) {
        tripwire_fini(&watch->wire);
        return;
    }
    uv_unref((uv_handle_t *)&watch->poll);
    watch->poll.data = watch;
}

void watch_fini(struct folder_watch *watch)
{
    if (watch->wired) {
        tripwire_fini(&watch->wire);
    }
    listing_fini(&watch->before);
}

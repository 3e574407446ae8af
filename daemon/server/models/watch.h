/* Reads the models folder on another thread: now and then, and on demand.
 *
 * It polls, because inotify sees neither a network file system's changes nor those behind a link.
 */
#ifndef SERVER_MODELS_WATCH_H
#define SERVER_MODELS_WATCH_H

#include <uv.h>

#include "daemon/server/models/listing.h"

struct scan {
    int64_t started_ns;
    const struct listing *listing;
    const struct listing *before; /* for a periodic scan the last such, and else NULL */
};

struct folder_watch {
    /* The owner sets these. */
    const char *folder;
    void (*prepare)(struct folder_watch *watch, struct listing *listing); /* may track files */
    void (*report)(struct folder_watch *watch, const struct scan *scan);

    uv_timer_t timer;
    uv_work_t work;
    bool running;
    bool demanded;
    bool due;
    bool periodic; /* the running scan */
    int64_t started_ns;
    struct listing listing; /* the other thread's while it runs */
    struct listing before;
};

/* Takes over the first listing. The timer does not hold the loop, whose owner closes it. */
void watch_start(struct folder_watch *watch, uv_loop_t *loop, struct listing *first, bool periodic);

/* After the loop has ended. A zeroed watch may be finished too. */
void watch_fini(struct folder_watch *watch);

/* A scan that starts now or later will be reported. */
void watch_demand(struct folder_watch *watch);

/* Logs the warnings about one name, or all for NULL. */
void listing_warn(const struct listing *listing, const char *name);

#endif

/* Reads the models folder on another thread: now and then, and on demand.
 *
 * It polls, since a file counts as whole only once it stays the same. When nothing has changed for
 * a while it rests on a tripwire instead, if that would see every change.
 */
#ifndef SERVER_MODELS_WATCH_H
#define SERVER_MODELS_WATCH_H

#include <uv.h>

#include "daemon/server/models/listing.h"
#include "daemon/server/models/tripwire.h"

struct scan {
    int64_t started_ns;
    const struct listing *listing;
    const struct listing *before; /* for a periodic scan the last such, and else NULL */
};

struct folder_watch {
    /* The owner sets these. */
    const char *folder;
    void (*prepare)(struct folder_watch *watch, struct listing *listing); /* may track files */
    /* Returns whether another scan with the same result would change nothing. */
    bool (*report)(struct folder_watch *watch, const struct scan *scan);

    uv_timer_t timer;
    uv_poll_t poll;
    uv_work_t work;
    bool running;
    bool demanded;
    bool due;
    bool periodic; /* the running scan */
    int64_t started_ns;
    struct listing before;
    bool wired;

    /* The other thread's while it runs. */
    struct listing listing;
    struct tripwire wire;
    unsigned calm; /* periodic scans since the last change */
};

/* Takes over the first listing. Its handles do not hold the loop, whose owner closes them. */
void watch_start(struct folder_watch *watch, uv_loop_t *loop, struct listing *first, bool periodic);

/* After the loop has ended. A zeroed watch may be finished too. */
void watch_fini(struct folder_watch *watch);

/* A scan that starts now or later will be reported. */
void watch_demand(struct folder_watch *watch);

/* Logs the warnings about one name, or all for NULL. */
void listing_warn(const struct listing *listing, const char *name);

#endif

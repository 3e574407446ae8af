/* Scans the models folder on another thread: when it may have changed, and on demand.
 *
 * It polls for as long as the owner waits for files to settle. Otherwise it rests until inotify
 * wakes it, if that would see every change. */
#ifndef SERVER_MODELS_FOLDER_WATCH_H
#define SERVER_MODELS_FOLDER_WATCH_H

#include <uv.h>

#include "daemon/server/models/folder_listing.h"

struct folder_scan {
    int64_t started_ns;
    struct listing *listing;
    const struct listing *before; /* of the last scan; empty for the first */
    const struct fs_events *events;
};

struct folder_watch {
    /* The owner sets these. */
    const char *folder;
    bool follows; /* false: it scans only on demand, and while the owner waits */
    void (*prepare)(struct folder_watch *watch, struct listing *listing); /* may track files */
    /* Returns whether the owner waits for nothing, so that only a change needs another scan. */
    bool (*report)(struct folder_watch *watch, const struct folder_scan *scan);

    struct fs_events events;
    uv_poll_t poll;
    uv_timer_t timer;
    uv_work_t work;
    bool running;
    bool demanded;
    bool changed; /* since the last scan began */
    bool resting;
    int64_t started_ns;
    struct listing last;
    struct listing listing; /* the other thread's while it runs */
};

/* Makes the first scan on this thread, and reports it. Its handles do not hold the loop, whose
 * owner closes them. */
void watch_start(struct folder_watch *watch, uv_loop_t *loop);

/* After the loop has ended. A zeroed watch may be finished too. */
void watch_fini(struct folder_watch *watch);

/* A scan that starts now or later will be reported. */
void watch_demand(struct folder_watch *watch);

/* Has one start within the polling period. */
void watch_wake(struct folder_watch *watch);

/* Brings `events` up to date. */
void watch_read_events(struct folder_watch *watch);

#endif

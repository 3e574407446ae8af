/* Wakes the loop at a given time. libuv's timers count whole milliseconds, which is too coarse for
 * a batch's delay. */
#ifndef SERVER_ALARM_H
#define SERVER_ALARM_H

#include <stdbool.h>
#include <uv.h>

struct alarm {
    uv_poll_t poll; /* does not keep the loop alive; its owner closes it */
    int descriptor;
    bool open;
    int64_t at_ns;
};

/* Returns a libuv result. */
int alarm_init(struct alarm *alarm, uv_loop_t *loop);

/* After the loop has closed the handle. A zeroed alarm may be finished too. */
void alarm_fini(struct alarm *alarm);

/* Replaces the time, which is clock_ns()'s, or INT64_MAX for never. */
void alarm_set(struct alarm *alarm, int64_t at_ns);

#endif

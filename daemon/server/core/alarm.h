/* Wakes the loop at a given time. libuv's timers count whole milliseconds, which is too coarse for
 * a batch's delay. */
#ifndef SERVER_CORE_ALARM_H
#define SERVER_CORE_ALARM_H

#include <opd/types.h>
#include <uv.h>

struct alarm {
    uv_poll_t poll; /* does not keep the loop alive; its owner closes it */
    int descriptor; /* above 0 while it is open, since 0 is always standard input */
    int64_t at_ns;
};

opd_status alarm_init(struct alarm *alarm, uv_loop_t *loop, opd_error *error);

/* After the loop has closed the handle. A zeroed alarm may be finished too. */
void alarm_fini(struct alarm *alarm);

/* Replaces the time, which is clock_ns()'s, or INT64_MAX for never. */
void alarm_set(struct alarm *alarm, int64_t at_ns);

#endif

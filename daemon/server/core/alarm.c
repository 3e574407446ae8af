#include "daemon/server/core/alarm.h"

#include <errno.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "daemon/base/clock.h"

static void on_expiry(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    alarm_set(poll->data, INT64_MAX);
}

opd_status alarm_init(struct alarm *alarm, uv_loop_t *loop, opd_error *error)
{
    int descriptor = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);

    *alarm = (struct alarm){.descriptor = descriptor, .at_ns = INT64_MAX};
    int result = descriptor > 0 ? uv_poll_init(loop, &alarm->poll, descriptor) : -errno;
    if (result == 0) {
        alarm->poll.data = alarm;
        uv_unref((uv_handle_t *)&alarm->poll);
        result = uv_poll_start(&alarm->poll, UV_READABLE, on_expiry);
    }
    return result == 0 ? OPD_OK : OPD_FAIL(error, OPD_UNAVAILABLE, "%s", uv_strerror(result));
}

void alarm_fini(struct alarm *alarm)
{
    if (alarm->descriptor > 0) {
        (void)close(alarm->descriptor);
        alarm->descriptor = 0;
    }
}

void alarm_set(struct alarm *alarm, int64_t at_ns)
{
    struct itimerspec setting = {0};

    if (alarm->descriptor <= 0 || at_ns == alarm->at_ns) {
        return;
    }
    if (at_ns != INT64_MAX) {
        setting.it_value = (struct timespec){at_ns / NS_PER_SECOND, at_ns % NS_PER_SECOND};
    }
    /* This also takes back an expiry that has not been read. */
    (void)timerfd_settime(alarm->descriptor, TFD_TIMER_ABSTIME, &setting, NULL);
    alarm->at_ns = at_ns;
}

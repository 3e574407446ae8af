#include "daemon/server/alarm.h"

#include <errno.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "daemon/base/clock.h"

static void on_ring(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    alarm_set(poll->data, INT64_MAX);
}

int alarm_init(struct alarm *alarm, uv_loop_t *loop)
{
    int descriptor = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);

    if (descriptor < 0) {
        return uv_translate_sys_error(errno);
    }
    *alarm = (struct alarm){.descriptor = descriptor, .open = true, .at_ns = INT64_MAX};
    int result = uv_poll_init(loop, &alarm->poll, descriptor);
    if (result != 0) {
        return result;
    }
    alarm->poll.data = alarm;
    uv_unref((uv_handle_t *)&alarm->poll);
    return uv_poll_start(&alarm->poll, UV_READABLE, on_ring);
}

void alarm_fini(struct alarm *alarm)
{
    if (alarm->open) {
        (void)close(alarm->descriptor);
        alarm->open = false;
    }
}

void alarm_set(struct alarm *alarm, int64_t at_ns)
{
    struct itimerspec setting = {0};

    if (!alarm->open || at_ns == alarm->at_ns) {
        return;
    }
    if (at_ns != INT64_MAX) {
        setting.it_value = (struct timespec){at_ns / NS_PER_SECOND, at_ns % NS_PER_SECOND};
    }
    /* This also takes back a ring that has not been heard. */
    (void)timerfd_settime(alarm->descriptor, TFD_TIMER_ABSTIME, &setting, NULL);
    alarm->at_ns = at_ns;
}

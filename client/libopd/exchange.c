/* A call is on a route, paused before a retry, or done, and only finish() makes it done.
 *
 * A retry never takes the connection that failed it: behind a load balancer only a new one can
 * reach another daemon. The old one stays open until the replies that are due on it have come. */
#include "client/libopd/exchange.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/timerfd.h>

enum {
    TIMER_KEY = 0,
};

/* The first also bounds how often a daemon that keeps refusing gets a new connection. */
static const int64_t pauses_us[OPD_MAX_RETRIES] = {20000, 200000};

/* A connection, and the calls that wait on it. */
struct route {
    LIST_ENTRY(route) entry;
    struct client_link link;
    struct call_list calls;
    uint64_t replies;
};

/* The timer is only ever moved closer, so a call that ends in time costs no system call. */
static void arm_timer(struct client_exchange *exchange, int64_t time)
{
    if (time < exchange->timer_due) {
        struct itimerspec setting = {.it_value = monotonic_timespec(time)};

        (void)timerfd_settime(exchange->timer.fd, TFD_TIMER_ABSTIME, &setting, NULL);
        exchange->timer_due = time;
    }
}

void exchange_wake(struct client_exchange *exchange)
{
    arm_timer(exchange, 1);
}

static void detach(struct client_call *call)
{
    if (call->route) {
        link_withdraw(&call->route->link, call->frame);
        call->route = NULL;
    }
    call_move(call, NULL);
}

static void finish(struct client_exchange *exchange, struct client_call *call)
{
    detach(call);
    TAILQ_REMOVE(&exchange->deadlines, call, by_deadline);
    free(call->frame);
    call->frame = NULL;
    call->done = true;
    call_move(call, call->callback ? &exchange->finished : NULL);
}

/* Ends a call whose reply is no longer wanted, and its work in the daemon. */
static void abandon(struct client_exchange *exchange, struct client_call *call)
{
    if (call->route) {
        link_cancel(&call->route->link, call->frame, call->id & FRAME_ID_MASK);
    }
    finish(exchange, call);
}

/* What became of a request that reached a daemon says more than a later failure to connect. */
static void fail_attempt(struct client_exchange *exchange, struct client_call *call, bool reached,
                         const opd_error *error)
{
    if (reached || !call->reached) {
        call->error = *error;
        call->reached = reached;
    }
    bool allowed = error->status == OPD_UNAVAILABLE && call->retries < call->most_retries;
    int64_t time = allowed ? monotonic_us() + pauses_us[call->retries] : NEVER;

    if (time >= call->deadline || time >= call->daemon_deadline) {
        finish(exchange, call);
        return;
    }
    detach(call);
    call->retry_time = time;
    call_move(call, &exchange->paused[call->retries++]);
    arm_timer(exchange, time);
}

static void close_route(struct client_exchange *exchange, struct route *route)
{
    link_fini(&route->link);
    if (exchange->current == route) {
        exchange->current = NULL;
    }
    LIST_REMOVE(route, entry);
    free(route);
}

static void lose_route(struct client_exchange *exchange, struct route *route,
                       const opd_error *error)
{
    route->link.write_closed =
        true; /* so that a frame that has begun is not copied for the link to end */
    for (struct client_call *call; (call = TAILQ_FIRST(&route->calls));) {
        fail_attempt(exchange, call, route->link.greeted, error);
    }
    close_route(exchange, route);
}

static void close_unused_routes(struct client_exchange *exchange)
{
    for (struct route *route = LIST_FIRST(&exchange->routes), *next; route; route = next) {
        next = LIST_NEXT(route, entry);
        if (route != exchange->current && TAILQ_EMPTY(&route->calls)) {
            close_route(exchange, route);
        }
    }
}

static opd_status open_route(struct client_exchange *exchange, opd_error *error)
{
    struct route *route = calloc(1, sizeof *route);

    exchange->current = NULL;
    close_unused_routes(exchange);
    if (!route) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "out of memory for a connection");
    }
    opd_status status =
        link_init(&route->link, &exchange->endpoint, exchange->epoll, ++exchange->last_key, error);
    if (status != OPD_OK) {
        link_fini(&route->link);
        free(route);
        return status;
    }
    TAILQ_INIT(&route->calls);
    LIST_INSERT_HEAD(&exchange->routes, route, entry);
    exchange->current = route;
    return OPD_OK;
}

/* Nobody may have looked at an idle connection since the daemon closed it. */
static bool can_take(const struct route *route, const struct client_call *call)
{
    return route && route->link.watch.key != call->last_route && !route->link.write_closed &&
           !(TAILQ_EMPTY(&route->calls) && link_is_stale(&route->link));
}

static void attempt(struct client_exchange *exchange, struct client_call *call)
{
    opd_error error;

    if (!can_take(exchange->current, call) && open_route(exchange, &error) != OPD_OK) {
        fail_attempt(exchange, call, false, &error);
        return;
    }
    struct route *route = exchange->current;
    call->route = route;
    call->last_route = route->link.watch.key;
    call->replies_before = route->replies;
    call_move(call, &route->calls);
    link_send(&route->link, call->frame, call->id & FRAME_ID_MASK);
}

opd_status exchange_add(struct client_exchange *exchange, struct client_call *call,
                        opd_error *error)
{
    struct client_call *before = TAILQ_LAST(&exchange->deadlines, call_list);

    if (!call_table_add(&exchange->table, call)) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "out of memory for the request");
    }
    while (before && before->deadline > call->deadline) {
        before = TAILQ_PREV(before, call_list, by_deadline);
    }
    if (before) {
        TAILQ_INSERT_AFTER(&exchange->deadlines, before, call, by_deadline);
    } else {
        TAILQ_INSERT_HEAD(&exchange->deadlines, call, by_deadline);
    }
    arm_timer(exchange, call->deadline);
    attempt(exchange, call);
    return OPD_OK;
}

void exchange_remove(struct client_exchange *exchange, struct client_call *call)
{
    if (!call->done) {
        abandon(exchange, call);
        close_unused_routes(exchange);
    }
    call_move(call, NULL);
    call_table_remove(&exchange->table, call);
}

static void take_reply(struct client_exchange *exchange, struct route *route,
                       const struct received_frame *received)
{
    struct client_call *call = call_table_find(&exchange->table, received->id);
    opd_error error;

    route->replies++;
    if (!call || call->route != route) {
        return; /* it was cancelled, or has run out of time */
    }
    if (opd_reply_new(&call->reply, received->message, received->size, &error) == OPD_OK) {
        finish(exchange, call);
    } else {
        fail_attempt(exchange, call, true, &error);
    }
}

static void serve_route(struct client_exchange *exchange, struct route *route, uint32_t events)
{
    struct received_frame received;
    opd_error error;
    opd_status status = link_advance(&route->link, events, &error);

    while (status == OPD_OK && (status = link_next(&route->link, &received, &error)) == OPD_OK &&
           received.message) {
        take_reply(exchange, route, &received);
    }
    if (status != OPD_OK) {
        lose_route(exchange, route, &error);
    }
}

static void expire(struct client_exchange *exchange, struct client_call *call)
{
    const struct route *route = call->route;

    /* A connection that was silent all that time may lead nowhere. Later calls get another. */
    if (route && route == exchange->current && route->replies == call->replies_before) {
        exchange->current = NULL;
    }
    opd_error_set(&call->error, OPD_DEADLINE_EXCEEDED, "no %s from %s within %" PRId64 " ms",
                  route && !route->link.greeted ? "greeting" : "reply", exchange->endpoint.url,
                  call->limit_ms);
    abandon(exchange, call);
}

static void serve_timer(struct client_exchange *exchange)
{
    const struct itimerspec off = {0};
    int64_t now = monotonic_us();
    struct client_call *call;

    (void)timerfd_settime(exchange->timer.fd, 0, &off, NULL);
    exchange->timer_due = NEVER;
    while ((call = TAILQ_FIRST(&exchange->deadlines)) && call->deadline <= now) {
        expire(exchange, call);
    }
    arm_timer(exchange, call ? call->deadline : NEVER);
    for (int i = 0; i < OPD_MAX_RETRIES; i++) {
        while ((call = TAILQ_FIRST(&exchange->paused[i])) && call->retry_time <= now) {
            call_shorten_timeout(call, now);
            attempt(exchange, call);
        }
        arm_timer(exchange, call ? call->retry_time : NEVER);
    }
}

static struct route *find_route(const struct client_exchange *exchange, uint64_t key)
{
    struct route *route = LIST_FIRST(&exchange->routes);

    while (route && route->link.watch.key != key) {
        route = LIST_NEXT(route, entry);
    }
    return route;
}

void exchange_handle(struct client_exchange *exchange, const struct epoll_event *events, int count)
{
    bool timer_fired = false;

    for (int i = 0; i < count; i++) {
        struct route *route = find_route(exchange, events[i].data.u64);

        timer_fired |= events[i].data.u64 == TIMER_KEY;
        if (route) {
            serve_route(exchange, route, events[i].events);
        }
    }
    if (timer_fired) { /* last, so that a reply that is here beats its time limit */
        serve_timer(exchange);
    }
    close_unused_routes(exchange);
}

void exchange_fail_all(struct client_exchange *exchange, const opd_error *error)
{
    for (struct client_call *call; (call = TAILQ_FIRST(&exchange->deadlines));) {
        call->error = *error;
        finish(exchange, call);
    }
}

bool exchange_is_connected(const struct client_exchange *exchange)
{
    const struct route *route = exchange->current;

    return route && route->link.greeted && !link_is_stale(&route->link);
}

opd_status exchange_init(struct client_exchange *exchange, const char *url, opd_error *error)
{
    *exchange = (struct client_exchange){.timer_due = NEVER};
    opd_status status = endpoint_parse(&exchange->endpoint, url, error);

    if (status != OPD_OK) {
        return status;
    }
    TAILQ_INIT(&exchange->deadlines);
    TAILQ_INIT(&exchange->finished);
    for (int i = 0; i < OPD_MAX_RETRIES; i++) {
        TAILQ_INIT(&exchange->paused[i]);
    }
    exchange->epoll = epoll_create1(EPOLL_CLOEXEC);
    exchange->timer = (struct watch){
        .epoll = exchange->epoll,
        .key = TIMER_KEY,
        .fd = exchange->epoll < 0 ? -1 : timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC),
    };
    if (exchange->timer.fd < 0 || !watch_for(&exchange->timer, EPOLLIN)) {
        status = OPD_FAIL(error, OPD_UNAVAILABLE, "cannot make a client: %s", strerror(errno));
        exchange_fini(exchange);
    }
    return status;
}

void exchange_fini(struct client_exchange *exchange)
{
    exchange->current = NULL;
    close_unused_routes(exchange);
    watch_close(&exchange->timer);
    if (exchange->epoll >= 0) {
        (void)close(exchange->epoll);
    }
}

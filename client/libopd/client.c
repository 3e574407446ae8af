/* A client has no thread of its own. Of the threads that wait in it, one polls for all, and the
 * others sleep until what they want has come or it is their turn. The lock is never held while
 * waiting, packing a request or running a callback. */
#include <opd/client.h>

#include "client/libopd/exchange.h"
#include "proto/messages/request.h"
#include "proto/util/address.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

enum {
    DEFAULT_TIMEOUT_MS = 5 * 60 * 1000,
    EVENTS_PER_POLL = 16,
};

struct waiter {
    LIST_ENTRY(waiter) entry;
    const struct client_call *call; /* NULL: any that has a callback */
    pthread_cond_t turn;
};

struct opd_client {
    pthread_mutex_t lock;
    struct client_exchange exchange;
    int64_t timeout_ms;
    int retries;
    char token[REQUEST_MAX_TEXT + 1]; /* empty if there is none */

    struct waiter *poller;
    LIST_HEAD(, waiter) sleepers;
    size_t pending;     /* calls whose callback has yet to start */
    size_t dispatchers; /* threads that are running callbacks */
    bool closing;

    /* The program polls `outer`: the exchange's events, and `wake_fd`, which is set for callbacks
     * that became due while some other function had those events. */
    int outer;
    int wake_fd;
    bool wake_fd_is_set;
    char url[];
};

const char *opd_version(void)
{
    return PACKAGE_VERSION;
}

static void lock(const opd_client *client)
{
    (void)pthread_mutex_lock((pthread_mutex_t *)&client->lock);
}

static void unlock(const opd_client *client)
{
    (void)pthread_mutex_unlock((pthread_mutex_t *)&client->lock);
}

static bool is_served(const opd_client *client, const struct waiter *waiter)
{
    return waiter->call ? waiter->call->done
                        : client->pending == 0 || !TAILQ_EMPTY(&client->exchange.finished);
}

static void wake_finished_waiters(opd_client *client)
{
    for (struct waiter *waiter = LIST_FIRST(&client->sleepers); waiter;
         waiter = LIST_NEXT(waiter, entry)) {
        if (is_served(client, waiter)) {
            (void)pthread_cond_signal(&waiter->turn);
        }
    }
    if (client->poller && is_served(client, client->poller)) {
        exchange_wake(&client->exchange);
    }
}

/* Tells whoever needs to know of what has changed. */
static void notify(opd_client *client)
{
    bool due = client->dispatchers == 0 && !TAILQ_EMPTY(&client->exchange.finished);
    eventfd_t count;

    if (due != client->wake_fd_is_set) {
        (void)(due ? eventfd_write(client->wake_fd, 1) : eventfd_read(client->wake_fd, &count));
        client->wake_fd_is_set = due;
    }
    wake_finished_waiters(client);
}

static void poll_for_all(opd_client *client, struct waiter *waiter, int64_t until)
{
    struct epoll_event events[EVENTS_PER_POLL];
    int64_t left = until - monotonic_us();
    int timeout_ms = until == NEVER ? -1 : left <= 0 ? 0 : (int)((left + 999) / 1000);

    client->poller = waiter;
    unlock(client);
    int count = epoll_wait(client->exchange.epoll, events, EVENTS_PER_POLL, timeout_ms);
    lock(client);
    client->poller = NULL;
    exchange_handle(&client->exchange, events, count);
    /* A dispatcher is about to run the callbacks, so it needs no wake-up. */
    (waiter->call ? notify : wake_finished_waiters)(client);
}

static void sleep_until(opd_client *client, struct waiter *waiter, int64_t until)
{
    struct timespec time = monotonic_timespec(until);

    LIST_INSERT_HEAD(&client->sleepers, waiter, entry);
    (void)(until == NEVER
               ? pthread_cond_wait(&waiter->turn, &client->lock)
               : pthread_cond_clockwait(&waiter->turn, &client->lock, CLOCK_MONOTONIC, &time));
    LIST_REMOVE(waiter, entry);
}

/* Takes the events that are there, even if it need not wait. */
static void await(opd_client *client, const struct client_call *call, int64_t until)
{
    struct waiter waiter = {.call = call, .turn = PTHREAD_COND_INITIALIZER};

    do {
        bool served = is_served(client, &waiter);

        if (!client->poller) {
            poll_for_all(client, &waiter, served ? 0 : until);
        } else if (!served) {
            sleep_until(client, &waiter, until);
        }
    } while (!is_served(client, &waiter) && monotonic_us() < until);
    if (!client->poller && !LIST_EMPTY(&client->sleepers)) {
        (void)pthread_cond_signal(&LIST_FIRST(&client->sleepers)->turn);
    }
    (void)pthread_cond_destroy(&waiter.turn);
}

static opd_status prepare(opd_client *client, const opd_request *request, struct client_call **call,
                          opd_error *error)
{
    char token[sizeof client->token];

    lock(client);
    int64_t timeout_ms = client->timeout_ms;
    int retries = client->retries;
    memcpy(token, client->token, strlen(client->token) + 1);
    unlock(client);

    opd_status status = call_new(call, request, token[0] != '\0' ? token : NULL, error);
    if (status == OPD_OK) {
        call_set_limit(*call, timeout_ms);
        (*call)->most_retries = retries;
    }
    return status;
}

static opd_status closed(opd_error *error)
{
    return OPD_FAIL(error, OPD_UNAVAILABLE, "the client was closed");
}

opd_status opd_client_call(opd_client *client, const opd_request *request, opd_reply **reply,
                           opd_error *error)
{
    struct client_call *call;
    opd_status status = prepare(client, request, &call, error);

    *reply = NULL;
    if (status != OPD_OK) {
        return status;
    }
    lock(client);
    status = client->closing ? closed(error) : exchange_add(&client->exchange, call, error);
    if (status == OPD_OK) {
        await(client, call, NEVER);
        exchange_remove(&client->exchange, call);
    }
    unlock(client);
    if (status == OPD_OK && !call->reply) {
        status = OPD_FAIL(error, call->error.status, "%s", call->error.message);
    }
    *reply = call->reply;
    call->reply = NULL;
    call_free(call);
    return status;
}

opd_status opd_client_submit(opd_client *client, const opd_request *request, opd_callback *callback,
                             void *context, uint64_t *id, opd_error *error)
{
    struct client_call *call;

    if (!callback) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the callback is NULL");
    }
    opd_status status = prepare(client, request, &call, error);
    if (status != OPD_OK) {
        return status;
    }
    call->callback = callback;
    call->context = context;
    lock(client);
    status = client->closing ? closed(error) : exchange_add(&client->exchange, call, error);
    if (status == OPD_OK) {
        client->pending++;
        if (id) {
            *id = call->id;
        }
        notify(client);
    }
    unlock(client);
    if (status != OPD_OK) {
        call_free(call);
    }
    return status;
}

/* Runs no more than are pending now, since each may submit a call that fails at once. */
static size_t run_callbacks(opd_client *client)
{
    size_t most = client->pending;
    size_t count = 0;

    client->dispatchers++;
    for (struct client_call *call;
         count < most && (call = TAILQ_FIRST(&client->exchange.finished));) {
        opd_reply *reply = call->reply;

        exchange_remove(&client->exchange, call);
        client->pending--;
        count++;
        unlock(client);
        call->reply = NULL;
        call->callback(call->context, reply, reply ? NULL : &call->error);
        call_free(call);
        lock(client);
    }
    client->dispatchers--;
    notify(client);
    return count;
}

size_t opd_client_dispatch(opd_client *client, int timeout_ms)
{
    int64_t until = timeout_ms < 0 ? NEVER : monotonic_us() + (int64_t)timeout_ms * 1000;

    lock(client);
    await(client, NULL, until);
    size_t count = run_callbacks(client);
    unlock(client);
    return count;
}

bool opd_client_cancel(opd_client *client, uint64_t id)
{
    lock(client);
    struct client_call *call = call_table_find(&client->exchange.table, id);
    bool found = call && call->id == id && call->callback;
    if (found) {
        exchange_remove(&client->exchange, call);
        call_free(call);
        client->pending--;
        notify(client);
    }
    unlock(client);
    return found;
}

size_t opd_client_pending(const opd_client *client)
{
    lock(client);
    size_t pending = client->pending;
    unlock(client);
    return pending;
}

int opd_client_fd(const opd_client *client)
{
    return client->outer;
}

const char *opd_client_url(const opd_client *client)
{
    return client->url;
}

bool opd_client_is_connected(const opd_client *client)
{
    lock(client);
    bool connected = exchange_is_connected(&client->exchange);
    unlock(client);
    return connected;
}

void opd_client_set_timeout(opd_client *client, int64_t milliseconds)
{
    lock(client);
    client->timeout_ms = milliseconds;
    unlock(client);
}

void opd_client_set_retries(opd_client *client, int retries)
{
    lock(client);
    client->retries = retries < OPD_MAX_RETRIES ? retries : OPD_MAX_RETRIES;
    unlock(client);
}

opd_status opd_client_set_token(opd_client *client, const char *token, opd_error *error)
{
    size_t size = token ? strlen(token) : 0;

    if (size > REQUEST_MAX_TEXT) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the token has %zu bytes; expected at most %d",
                        size, REQUEST_MAX_TEXT);
    }
    lock(client);
    memcpy(client->token, token ? token : "", size + 1);
    unlock(client);
    return OPD_OK;
}

static opd_status open_descriptors(opd_client *client, opd_error *error)
{
    struct epoll_event readable = {.events = EPOLLIN};

    client->outer = epoll_create1(EPOLL_CLOEXEC);
    client->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (client->outer < 0 || client->wake_fd < 0 ||
        epoll_ctl(client->outer, EPOLL_CTL_ADD, client->wake_fd, &readable) != 0 ||
        epoll_ctl(client->outer, EPOLL_CTL_ADD, client->exchange.epoll, &readable) != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot make a client: %s", strerror(errno));
    }
    return OPD_OK;
}

static opd_status make_client(opd_client **client, const char *url, opd_error *error)
{
    opd_client *made = malloc(sizeof *made + strlen(url) + 1);

    if (!made) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "out of memory for a client");
    }
    *made = (opd_client){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .timeout_ms = DEFAULT_TIMEOUT_MS,
        .retries = OPD_MAX_RETRIES,
    };
    memcpy(made->url, url, strlen(url) + 1);
    opd_status status = exchange_init(&made->exchange, made->url, error);
    if (status != OPD_OK) {
        free(made);
        return status;
    }
    status = open_descriptors(made, error);
    if (status == OPD_OK) {
        status = opd_client_set_token(made, secure_getenv("OPD_TOKEN"), error);
    }
    if (status != OPD_OK) {
        opd_client_free(made);
        return status;
    }
    *client = made;
    return OPD_OK;
}

opd_status opd_client_new(opd_client **client, const char *url, opd_error *error)
{
    const char *variable = secure_getenv("OPD_URL");
    char fallback[PATH_MAX];

    *client = NULL;
    if (url || (variable && variable[0] != '\0')) {
        return make_client(client, url ? url : variable, error);
    }
    opd_status status = address_find(fallback, sizeof fallback, ADDRESS_SERVICE, error);
    return status == OPD_OK ? make_client(client, fallback, error) : status;
}

void opd_client_free(opd_client *client)
{
    opd_error error;

    if (!client) {
        return;
    }
    lock(client);
    client->closing = true;
    (void)closed(&error);
    exchange_fail_all(&client->exchange, &error);
    (void)run_callbacks(client);
    unlock(client);

    exchange_fini(&client->exchange);
    if (client->outer >= 0) {
        (void)close(client->outer);
    }
    if (client->wake_fd >= 0) {
        (void)close(client->wake_fd);
    }
    (void)pthread_mutex_destroy(&client->lock);
    free(client);
}

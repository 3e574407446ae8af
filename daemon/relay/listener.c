#include "daemon/relay/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"

enum {
    HANDSHAKE_TIMEOUT_MS = 10000,
    RETRY_MS = 1000,
    BACKLOG = 128,
};

static void end_handshake(struct relay_handshake *handshake)
{
    pair_close(handshake->pair);
    handshake->pair = NULL;
}

static opd_status on_first_message(void *context, const struct link_message *message,
                                   opd_error *error)
{
    struct relay_handshake *handshake = context;
    struct relay_listener *listener = handshake->listener;
    struct pair *pair = handshake->pair;

    (void)error;
    handshake->pair = NULL;
    relay_listener_stop(listener);
    relay_session_start(listener->session, pair, handshake->peer, message);
    return OPD_OK;
}

/* Anybody can connect, so this logs at most once a second, and never for a mere probe. */
static void on_lost(void *context, enum pair_stage stage, const opd_error *error)
{
    struct relay_handshake *handshake = context;
    struct relay_listener *listener = handshake->listener;
    bool gone = error->status == OPD_UNAVAILABLE || error->status == OPD_DEADLINE_EXCEEDED;

    if (!gone && clock_ns() >= listener->quiet_until_ns) {
        listener->quiet_until_ns = clock_ns() + NS_PER_SECOND;
        if (error->status == OPD_PERMISSION_DENIED) {
            log_warning("the TLS handshake with %s failed: %s", handshake->peer, error->message);
        } else {
            log_warning("cannot serve the opd at %s: %s%s", handshake->peer, error->message,
                        stage == PAIR_GREETING ? ", so it may be an older release; install the "
                                                 "same release on both machines"
                                               : "");
        }
    }
    end_handshake(handshake);
}

static void begin_handshake(struct relay_listener *listener, int descriptor,
                            const struct sockaddr *peer, socklen_t size)
{
    static const struct pair_events events = {.message = on_first_message, .lost = on_lost};
    struct relay_handshake *handshake = listener->handshakes;
    struct tls_session *tls = tls_session_new(listener->credentials, NULL);

    for (size_t i = 1; handshake->pair && i < RELAY_HANDSHAKES; i++) {
        struct relay_handshake *other = &listener->handshakes[i];

        handshake = !other->pair || other->since_ns < handshake->since_ns ? other : handshake;
    }
    end_handshake(handshake);
    *handshake = (struct relay_handshake){
        .listener = listener,
        .pair = tls ? pair_new(listener->poll.loop, tls, &events, handshake) : NULL,
        .peer = "an unknown address",
        .since_ns = clock_ns(),
    };
    if (!handshake->pair) {
        (void)close(descriptor);
        return;
    }
    (void)getnameinfo(peer, size, handshake->peer, sizeof handshake->peer, NULL, 0, NI_NUMERICHOST);
    pair_set_timeout(handshake->pair, HANDSHAKE_TIMEOUT_MS);
    pair_adopt(handshake->pair, descriptor);
}

/* Notes the port, if the system has chosen it. */
static opd_status open_socket(struct relay_listener *listener, int *descriptor, opd_error *error)
{
    struct sockaddr *address = (struct sockaddr *)&listener->address;

    *descriptor = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*descriptor >= 0 &&
        setsockopt(*descriptor, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(*descriptor, address, listener->address_size) == 0 &&
        listen(*descriptor, BACKLOG) == 0 &&
        getsockname(*descriptor, address, &listener->address_size) == 0) {
        return OPD_OK;
    }
    opd_error_set(error, OPD_UNAVAILABLE, "cannot listen on %s: %s", listener->url,
                  strerror(errno));
    if (*descriptor >= 0) {
        (void)close(*descriptor);
    }
    return OPD_UNAVAILABLE;
}

/* The new socket takes the old one's number, which the poll knows. */
static void reopen(struct relay_listener *listener)
{
    opd_error error;
    int descriptor;

    log_warning("the listener no longer accepts, and is opened anew");
    if (open_socket(listener, &descriptor, &error)) {
        log_error("%s", error.message);
    } else {
        (void)dup3(descriptor, listener->descriptor, O_CLOEXEC);
        (void)close(descriptor);
    }
}

static void on_retry(uv_timer_t *retry)
{
    relay_listener_start(retry->data);
}

static void on_readable(uv_poll_t *poll, int status, int events)
{
    struct relay_listener *listener = poll->data;
    struct sockaddr_storage peer;
    socklen_t size = sizeof peer;
    int descriptor = accept4(listener->descriptor, (struct sockaddr *)&peer, &size,
                             SOCK_NONBLOCK | SOCK_CLOEXEC);
    int cause = descriptor < 0 ? errno : 0;

    (void)events;
    if (descriptor >= 0) {
        begin_handshake(listener, descriptor, (struct sockaddr *)&peer, size);
    }
    /* Such a failure, as for lack of descriptors, would come again at once. */
    if (status != 0 || (cause != 0 && cause != EAGAIN && cause != ECONNABORTED)) {
        (void)uv_poll_stop(poll);
        (void)uv_timer_start(&listener->retry, on_retry, RETRY_MS, 0);
    }
    if (cause == EINVAL) {
        reopen(listener);
    }
}

void relay_listener_start(struct relay_listener *listener)
{
    (void)uv_poll_start(&listener->poll, UV_READABLE, on_readable);
}

void relay_listener_stop(struct relay_listener *listener)
{
    (void)uv_poll_stop(&listener->poll);
    (void)uv_timer_stop(&listener->retry);
    for (size_t i = 0; i < RELAY_HANDSHAKES; i++) {
        end_handshake(&listener->handshakes[i]);
    }
}

opd_status relay_listener_open(struct relay_listener *listener, uv_loop_t *loop,
                               const struct tls_address *address, opd_error *error)
{
    static const struct addrinfo hints = {.ai_flags = AI_PASSIVE | AI_NUMERICSERV,
                                          .ai_socktype = SOCK_STREAM};
    const char *host = strcmp(address->host, "*") == 0 ? NULL : address->host;
    char port[sizeof address->port] = "";
    struct addrinfo *found;

    int result = getaddrinfo(host, address->port, &hints, &found);
    if (result != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot listen on %s: %s", listener->url,
                        gai_strerror(result));
    }
    memcpy(&listener->address, found->ai_addr, found->ai_addrlen);
    listener->address_size = found->ai_addrlen;
    freeaddrinfo(found);
    if (open_socket(listener, &listener->descriptor, error)) {
        return error->status;
    }
    result = uv_poll_init(loop, &listener->poll, listener->descriptor);
    if (result != 0) {
        (void)close(listener->descriptor);
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot listen on %s: %s", listener->url,
                        uv_strerror(result));
    }
    (void)uv_timer_init(loop, &listener->retry);
    listener->poll.data = listener;
    listener->retry.data = listener;
    (void)getnameinfo((struct sockaddr *)&listener->address, listener->address_size, NULL, 0, port,
                      sizeof port, NI_NUMERICSERV);
    log_info("listening on %.*s:%s", (int)(strrchr(listener->url, ':') - listener->url),
             listener->url, port);
    return OPD_OK;
}

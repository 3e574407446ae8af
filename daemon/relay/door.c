/* nng's listeners have been seen to stop accepting without a word. So while it waits, the door
 * knocks at itself every second, and is replaced if the knocks do not arrive. */
#include "daemon/relay/door.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"

#define HANDSHAKE_NS ((int64_t)10 * NS_PER_SECOND)

enum {
    MISSES = 2, /* in a row */
    REOPEN_ATTEMPTS = 100,
    REOPEN_PAUSE_US = 20000,
};

struct watch {
    int64_t due_ns;
    int knock;  /* our own connection, or -1 */
    int misses; /* knocks since the last connection came */
};

opd_status door_init(struct door *door, const char *url, const struct credentials *credentials,
                     opd_error *error)
{
    char host[NNG_MAXADDRLEN];

    *door = (struct door){0};
    (void)sem_init(&door->bell, 0, 0);
    if (trunk_parse_url(url, host, &door->port, error)) {
        return error->status;
    }
    (void)snprintf(door->url, sizeof door->url, "%s", url);
    bool made = pending_init(&door->accepting, &door->bell);
    for (size_t i = 0; made && i < DOOR_CALLERS; i++) {
        made = pending_init(&door->callers[i].opening, &door->bell);
    }
    return made ? credentials_load(credentials, NULL, &door->config, error)
                : OPD_FAIL(error, OPD_UNAVAILABLE, "out of memory");
}

static void dismiss(struct caller *caller)
{
    if (caller->stream) {
        nng_stream_close(caller->stream);
        nng_aio_wait(caller->opening.aio);
        nng_stream_free(caller->stream);
        caller->stream = NULL;
    }
}

static void dismiss_all(struct door *door)
{
    for (size_t i = 0; i < DOOR_CALLERS; i++) {
        dismiss(&door->callers[i]);
    }
}

static void stop_listening(struct door *door)
{
    if (door->listener) {
        nng_stream_listener_close(door->listener);
        nng_aio_wait(door->accepting.aio);
        if (nng_aio_result(door->accepting.aio) == 0) {
            nng_stream_free(nng_aio_get_output(door->accepting.aio, 0));
        }
        nng_stream_listener_free(door->listener);
        door->listener = NULL;
    }
}

void door_fini(struct door *door)
{
    stop_listening(door);
    dismiss_all(door);
    pending_fini(&door->accepting);
    for (size_t i = 0; i < DOOR_CALLERS; i++) {
        pending_fini(&door->callers[i].opening);
    }
    if (door->config) {
        nng_tls_config_free(door->config);
    }
    (void)sem_destroy(&door->bell);
}

static int start_listening(struct door *door)
{
    nng_stream_listener *listener;
    int port = 0;

    int result = nng_stream_listener_alloc(&listener, door->url);
    if (result) {
        return result;
    }
    result = nng_stream_listener_set_ptr(listener, NNG_OPT_TLS_CONFIG, door->config);
    result = result ? result : nng_stream_listener_listen(listener);
    result = result ? result : nng_stream_listener_get_int(listener, NNG_OPT_TCP_BOUND_PORT, &port);
    if (result) {
        nng_stream_listener_free(listener);
        return result;
    }
    char *colon = strrchr(door->url, ':');
    door->port = (uint16_t)port;
    (void)snprintf(colon, (size_t)(door->url + sizeof door->url - colon), ":%u", door->port);
    door->listener = listener;
    nng_stream_listener_accept(listener, pending_begin(&door->accepting));
    return 0;
}

opd_status door_open(struct door *door, opd_error *error)
{
    int attempts = door->listener ? REOPEN_ATTEMPTS : 1;

    stop_listening(door);
    int result = start_listening(door);
    /* nng closes the last listener's descriptor a little after it says so. */
    while (result == NNG_EADDRINUSE && --attempts > 0) {
        (void)usleep(REOPEN_PAUSE_US);
        result = start_listening(door);
    }
    return result ? OPD_FAIL(error, OPD_UNAVAILABLE, "cannot listen on %s: %s", door->url,
                             nng_strerror(result))
                  : OPD_OK;
}

opd_status door_rekey(struct door *door, const struct credentials *credentials, opd_error *error)
{
    nng_tls_config *config = NULL;

    if (credentials_load(credentials, NULL, &config, error)) {
        return error->status;
    }
    (void)nng_stream_listener_set_ptr(door->listener, NNG_OPT_TLS_CONFIG, config);
    nng_tls_config_free(door->config);
    door->config = config;
    nng_aio_cancel(door->accepting.aio); /* which has taken the old one already */
    return OPD_OK;
}

static void name_peer(struct caller *caller)
{
    nng_sockaddr peer;

    (void)snprintf(caller->address, sizeof caller->address, "an unknown address");
    if (nng_stream_get_addr(caller->stream, NNG_OPT_REMADDR, &peer) == 0) {
        bool four = peer.s_family == NNG_AF_INET;

        (void)inet_ntop(four ? AF_INET : AF_INET6,
                        four ? (void *)&peer.s_in.sa_addr : peer.s_in6.sa_addr, caller->address,
                        sizeof caller->address);
    }
}

/* Waiting for its first byte drives the handshake. */
static void admit(struct door *door, nng_stream *stream)
{
    struct caller *caller = door->callers;

    for (size_t i = 1; caller->stream && i < DOOR_CALLERS; i++) {
        struct caller *other = &door->callers[i];

        caller = !other->stream || other->since_ns < caller->since_ns ? other : caller;
    }
    dismiss(caller);
    caller->stream = stream;
    caller->since_ns = clock_ns();
    name_peer(caller);
    pending_receive(&caller->opening, stream, &caller->byte, 1);
}

static void take_new(struct door *door, struct watch *watch)
{
    if (!door->accepting.done) {
        return;
    }
    if (nng_aio_result(door->accepting.aio) == 0) {
        admit(door, nng_aio_get_output(door->accepting.aio, 0));
        watch->misses = 0;
    } else {
        (void)usleep(REOPEN_PAUSE_US); /* it may well fail again at once */
    }
    nng_stream_listener_accept(door->listener, pending_begin(&door->accepting));
}

/* True if it has passed. Otherwise it is dismissed, unless it still has time. */
static bool examine(struct door *door, struct caller *caller)
{
    int64_t now_ns = clock_ns();
    bool verified = false;

    if (!caller->opening.done && now_ns - caller->since_ns < HANDSHAKE_NS) {
        return false;
    }
    int result = caller->opening.done ? nng_aio_result(caller->opening.aio) : NNG_ETIMEDOUT;
    if (result == 0 && caller->byte == TRUNK_OPENING &&
        nng_stream_get_bool(caller->stream, NNG_OPT_TLS_VERIFIED, &verified) == 0 && verified) {
        return true;
    }
    if ((result == NNG_ECRYPTO || result == NNG_EPEERAUTH) && now_ns >= door->quiet_until_ns) {
        log_warning(
            "the TLS handshake with %s failed: it lacks a valid clientAuth certificate from "
            "the CA in --ca, or it refuses ours; opd's log says which",
            caller->address);
        door->quiet_until_ns = now_ns + NS_PER_SECOND;
    }
    dismiss(caller);
    return false;
}

/* Starts a connection to our own listener, which says nothing. Returns its descriptor, or -1. */
static int knock(const struct door *door)
{
    union {
        struct sockaddr any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    } address = {.six = {.sin6_family = AF_INET6, .sin6_port = htons(door->port)}};
    nng_sockaddr own;

    if (nng_stream_listener_get_addr(door->listener, NNG_OPT_LOCADDR, &own) != 0) {
        return -1;
    }
    if (own.s_family == NNG_AF_INET) {
        address.four = (struct sockaddr_in){
            .sin_family = AF_INET, .sin_port = htons(door->port), .sin_addr = {own.s_in.sa_addr}};
    } else {
        memcpy(&address.six.sin6_addr, own.s_in6.sa_addr, sizeof address.six.sin6_addr);
        address.six.sin6_scope_id = own.s_in6.sa_scope;
    }
    int descriptor = socket(address.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (descriptor >= 0) {
        (void)connect(descriptor, &address.any, sizeof address);
    }
    return descriptor;
}

static void hang_up(struct watch *watch)
{
    if (watch->knock >= 0) {
        (void)close(watch->knock);
        watch->knock = -1;
    }
}

static opd_status check(struct door *door, struct watch *watch, opd_error *error)
{
    if (clock_ns() < watch->due_ns) {
        return OPD_OK;
    }
    hang_up(watch);
    watch->due_ns = clock_ns() + NS_PER_SECOND;
    if (watch->misses++ < MISSES) {
        watch->knock = knock(door);
        return OPD_OK;
    }
    log_warning("the listener no longer accepts, and is opened anew");
    watch->misses = 0;
    return door_open(door, error);
}

opd_status door_wait(struct door *door, const atomic_bool *cancel, nng_stream **stream,
                     char address[static INET6_ADDRSTRLEN], opd_error *error)
{
    struct watch watch = {.knock = -1, .due_ns = clock_ns() + NS_PER_SECOND};
    opd_status status = OPD_OK;

    *stream = NULL;
    while (!status && !*stream && !*cancel) {
        bell_wait(&door->bell);
        take_new(door, &watch);
        for (struct caller *caller = door->callers;
             !*stream && caller < door->callers + DOOR_CALLERS; caller++) {
            if (caller->stream && examine(door, caller)) {
                *stream = caller->stream;
                caller->stream = NULL;
                memcpy(address, caller->address, sizeof caller->address);
            }
        }
        status = *stream ? OPD_OK : check(door, &watch, error);
    }
    hang_up(&watch);
    if (*stream) {
        dismiss_all(door);
    }
    return status;
}

/* libmicrohttpd owns the socket. To close a client is to shut that down, which it then notices. */
#include "daemon/server/http/peer.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/http/exchange.h"
#include "daemon/server/http/identity.h"
#include "daemon/server/server.h"

enum {
    KEEP_ALIVE_MS = 120000, /* longer than proxies keep theirs, so that they close first */
    REMINDER_MS = 10,
    MOST_SURPLUS = 16,
};

static void on_watch(uv_timer_t *timer)
{
    struct peer *peer = timer->data;

    if (peer->left) {
        /* libmicrohttpd waits for edges, and misses an end that came with the last bytes. This
         * makes another edge, and discards nothing. */
        (void)shutdown(peer->descriptor, SHUT_RD);
    } else if (peer->progress < CONFIG_LEAST_PROGRESS) {
        log_debug("closing an HTTP connection: the client %s",
                  peer_is_busy(peer) ? "stalled inside a request" : "sends no request");
        (void)shutdown(peer->descriptor, SHUT_RDWR);
    }
    peer->progress = 0;
}

static void watch(struct peer *peer, uint64_t period_ms)
{
    peer->progress = 0;
    period_ms = peer->left ? REMINDER_MS : period_ms;
    (void)uv_timer_start(&peer->watch, on_watch, period_ms, period_ms);
}

void peer_enter(struct peer *peer, enum peer_stage stage)
{
    size_t stall_ms = peer->server->config->stall_timeout_ms;

    peer->stage = stage;
    seat_stir(&peer->caller.seat, stage < PEER_SENDING    ? SEAT_SILENT
                                  : stage == PEER_SENDING ? SEAT_SENDING
                                                          : SEAT_BUSY);
    switch (stage) {
    case PEER_IDLE:
        peer->idle_since_ms = uv_now(&peer->server->loop);
        (void)MHD_set_connection_option(peer->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
        watch(peer, size_max(stall_ms, KEEP_ALIVE_MS));
        break;
    case PEER_NEW:
    case PEER_SENDING:
        watch(peer, stall_ms);
        break;
    case PEER_WAITING:
        (void)uv_timer_stop(&peer->watch);
        break;
    case PEER_READING:
        /* Only libmicrohttpd sees how far an answer has got, and it counts whole seconds. */
        (void)uv_timer_stop(&peer->watch);
        (void)MHD_set_connection_option(peer->connection, MHD_CONNECTION_OPTION_TIMEOUT,
                                        (unsigned)((stall_ms + 999) / 1000));
        break;
    }
}

void peer_suspend(struct peer *peer)
{
    peer->suspended = true;
    MHD_suspend_connection(peer->connection);
}

void peer_resume(struct peer *peer)
{
    if (peer->suspended) {
        peer->suspended = false;
        MHD_resume_connection(peer->connection);
        http_wake(&peer->server->http);
    }
}

/* libmicrohttpd does not look at a suspended connection, so it would not see this. */
static void on_departure(uv_poll_t *poll, int status, int events)
{
    struct peer *peer = poll->data;

    (void)status;
    (void)events;
    (void)uv_poll_stop(poll);
    peer->left = true;
    if (uv_is_active((uv_handle_t *)&peer->watch)) {
        watch(peer, REMINDER_MS);
    }
    if (peer->exchange) {
        exchange_abandon(peer->exchange);
    }
}

static void evict(void *peer)
{
    (void)shutdown(((struct peer *)peer)->descriptor, SHUT_RDWR);
}

static struct peer *peer_new(struct server *server, struct MHD_Connection *connection)
{
    int descriptor =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    struct peer *peer = calloc(1, sizeof *peer);

    if (!peer || uv_poll_init(&server->loop, &peer->departure, descriptor) != 0) {
        (void)shutdown(descriptor, SHUT_RDWR);
        free(peer);
        return NULL;
    }
    caller_init(&peer->caller, exchange_deliver);
    peer->caller.admin = access_trusts_peer(descriptor);
    peer->caller.lingers = true;
    peer->server = server;
    peer->connection = connection;
    peer->descriptor = descriptor;
    if (server->http.identity) {
        peer->identity = identity_present(server->http.identity, connection);
    }
    peer->idle_since_ms = uv_now(&server->loop);
    peer->surplus = !seat_take(&peer->caller.seat, &server->seats, evict, peer);
    server->http.surplus += peer->surplus;
    LIST_INSERT_HEAD(&server->http.peers, peer, link);

    (void)uv_timer_init(&server->loop, &peer->watch);
    peer->departure.data = peer;
    peer->watch.data = peer;
    peer->open_handles = 2;
    (void)uv_poll_start(&peer->departure, UV_DISCONNECT, on_departure);
    peer_enter(peer, PEER_NEW);
    return peer;
}

static void on_closed(uv_handle_t *handle)
{
    struct peer *peer = handle->data;

    if (--peer->open_handles == 0) {
        identity_release(peer->identity); /* libmicrohttpd has ended the TLS session by now */
        free(peer);
    }
}

static void peer_free(struct peer *peer)
{
    struct server *server = peer->server;

    caller_leave(&peer->caller);
    seat_leave(&peer->caller.seat);
    server->http.surplus -= peer->surplus;
    LIST_REMOVE(peer, link);
    uv_close((uv_handle_t *)&peer->departure, on_closed);
    uv_close((uv_handle_t *)&peer->watch, on_closed);
}

void peer_on_connection(void *server, struct MHD_Connection *connection, void **context,
                        enum MHD_ConnectionNotificationCode event)
{
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        *context = peer_new(server, connection);
    } else if (*context) {
        peer_free(*context);
    }
}

struct peer *peer_of(struct MHD_Connection *connection)
{
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

void *peer_on_request_line(void *unused, const char *uri, struct MHD_Connection *connection)
{
    struct peer *peer = peer_of(connection);

    (void)unused;
    (void)uri;
    if (peer) {
        peer_enter(peer, PEER_SENDING);
    }
    return NULL;
}

static void free_handle(uv_handle_t *handle)
{
    free(handle);
}

/* libuv gives a socket only inside a handle, and closes it with that. Returns -1 on failure. */
static int take_socket(union uv_any_handle *carrier, uv_stream_t *listener)
{
    bool ipc = listener->type == UV_NAMED_PIPE;
    int descriptor = -1;

    (void)(ipc ? uv_pipe_init(listener->loop, &carrier->pipe, 0)
               : uv_tcp_init(listener->loop, &carrier->tcp));
    if (uv_accept(listener, &carrier->stream) == 0 &&
        uv_fileno(&carrier->handle, &descriptor) == 0) {
        if (!ipc) {
            (void)uv_tcp_keepalive(&carrier->tcp, 1, 60);
        }
        descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    }
    uv_close(&carrier->handle, free_handle);
    return descriptor;
}

void peer_accept(struct server *server, uv_stream_t *listener)
{
    union uv_any_handle *carrier = malloc(sizeof *carrier);
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;

    if (!carrier) {
        /* libuv would never offer a client on this listener again. */
        log_error("out of memory while accepting a client");
        server_abort(server);
        return;
    }
    int descriptor = take_socket(carrier, listener);
    if (descriptor < 0) {
        return;
    }
    if ((!seats_have_room(&server->seats) && server->http.surplus == MOST_SURPLUS) ||
        getpeername(descriptor, (struct sockaddr *)&address, &size) != 0) {
        (void)close(descriptor);
        return;
    }
    /* This closes the socket if it fails. */
    (void)MHD_add_connection(server->http.daemon, descriptor, (struct sockaddr *)&address, size);
    http_wake(&server->http);
}

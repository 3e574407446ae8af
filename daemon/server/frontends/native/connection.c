/* A connection is freed only in libuv's close callback, which is also where its calls are
 * abandoned. So closing one, as a failed write does, pulls nothing from under the code that is
 * running. */
#include "daemon/server/clients/connection.h"

#include <linux/sockios.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/calls/admission.h"
#include "daemon/server/server.h"

enum {
    /* These keep one client from holding the loop. */
    LONGEST_READ = 1 << 20,
    LONGEST_TURN_NS = 100000,
    DEPARTURE_CHECK_MS = 10, /* for a client that has shut its sending side and awaits replies */
    /* A client that reads no replies is not read from either, once both of these are passed. */
    OWN_BACKLOG = 64 << 10,
    TOTAL_BACKLOG = 32 << 20,
    MOST_BACKLOG = 128 << 20, /* past this, no one reply may pass OWN_BACKLOG */
};

/* Watches one direction, and only while a frame is partway. */
struct watch {
    uv_timer_t timer;
    uint64_t mark; /* the bytes moved when the timer started */
};

struct connection {
    struct caller caller; /* first, so that deliver() finds the connection */
    struct server *server;
    union {
        uv_handle_t handle;
        uv_stream_t stream;
        uv_pipe_t pipe;
        uv_tcp_t tcp;
    };
    struct framing framing;
    struct call *incoming; /* NULL between frames, and in one that is being discarded */
    bool paused;
    bool drained;        /* the client has nothing more to say */
    bool dismissed;      /* what it says is ignored */
    bool probed;         /* the first byte of the next reply has gone ahead */
    int64_t turn_end_ns; /* 0 unless libuv is in a series of reads */

    char *withheld; /* what had been read when it clogged, or NULL */
    size_t withheld_size;

    uint64_t bytes_read;
    uint64_t bytes_queued;
    size_t unsent;
    size_t unsent_heap;
    struct watch reading;
    struct watch writing;
    unsigned open_handles;
    LIST_ENTRY(connection) link;
};

/* What the socket did not take at once. */
struct parcel {
    uv_write_t write;
    struct reply reply;
    char header[FRAMING_MAX_HEADER];
};

static void lend_buffer(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer);
static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer);
static void take_scratch(struct connection *connection, const char *bytes, size_t size);

static void on_closed(uv_handle_t *handle)
{
    struct connection *connection = handle->data;

    if (--connection->open_handles > 0) {
        return;
    }
    caller_leave(&connection->caller);
    call_free(connection->incoming);
    free(connection->withheld);
    LIST_REMOVE(connection, link);
    free(connection);
}

static bool is_closing(const struct connection *connection)
{
    return uv_is_closing(&connection->handle);
}

static void hang_up(struct connection *connection, const char *why)
{
    if (is_closing(connection)) {
        return;
    }
    if (why) {
        log_debug("closing a connection: %s", why);
    }
    seat_leave(&connection->caller.seat);
    uv_close(&connection->handle, on_closed);
    uv_close((uv_handle_t *)&connection->reading.timer, on_closed);
    uv_close((uv_handle_t *)&connection->writing.timer, on_closed);
}

void connections_close(struct connections *connections, const opd_error *error)
{
    for (struct connection *connection = LIST_FIRST(&connections->all); connection;
         connection = LIST_NEXT(connection, link)) {
        caller_fail(&connection->caller, error);
        hang_up(connection, NULL);
    }
}

/* A closed TCP socket answers the client's next byte with a reset, and drops what it still holds.
 */
static bool holds_replies(const struct connection *connection)
{
    uv_os_fd_t descriptor;
    int bytes = 0;

    return !connection->framing.ipc && uv_fileno(&connection->handle, &descriptor) == 0 &&
           ioctl(descriptor, SIOCOUTQ, &bytes) == 0 && bytes > 0;
}

bool connections_dismiss(struct connections *connections)
{
    bool done = true;

    for (struct connection *connection = LIST_FIRST(&connections->all); connection;
         connection = LIST_NEXT(connection, link)) {
        if (holds_replies(connection)) {
            call_free(connection->incoming);
            connection->incoming = NULL;
            connection->dismissed = true;
            done = false;
        } else {
            hang_up(connection, NULL);
        }
    }
    return done;
}

static uint64_t bytes_moved(const struct connection *connection, const struct watch *watch)
{
    if (watch == &connection->reading) {
        return connection->bytes_read;
    }
    return connection->bytes_queued - uv_stream_get_write_queue_size(&connection->stream);
}

static void on_watch(uv_timer_t *timer)
{
    struct connection *connection = timer->data;
    struct watch *watch = (struct watch *)timer;
    uint64_t moved = bytes_moved(connection, watch);

    if (moved - watch->mark < CONFIG_LEAST_PROGRESS) {
        hang_up(connection, watch == &connection->reading ? "the client stalled inside a message"
                                                          : "the client does not read its replies");
    }
    watch->mark = moved;
}

static void set_watch(struct connection *connection, struct watch *watch, bool wanted)
{
    uint64_t period = connection->server->config->stall_timeout_ms;

    if (!wanted) {
        (void)uv_timer_stop(&watch->timer);
    } else if (!uv_is_active((uv_handle_t *)&watch->timer)) {
        watch->mark = bytes_moved(connection, watch);
        (void)uv_timer_start(&watch->timer, on_watch, period, period);
    }
}

static bool is_clogged(const struct connection *connection)
{
    return connection->unsent_heap > OWN_BACKLOG &&
           connection->server->connections.unsent_heap > TOTAL_BACKLOG;
}

/* A native request shows its token only once it is whole, which matters only if one is needed. */
static enum seat_use use_while_nothing_is_due(const struct connection *connection)
{
    if (!connection->incoming) {
        return SEAT_SILENT;
    }
    return connection->server->access.needs_token ? SEAT_SENDING : SEAT_BUSY;
}

/* Brings reading, the watches, the seat and the connection's life in line with its state. */
static void settle(struct connection *connection)
{
    bool paused = is_clogged(connection) || connection->withheld || connection->drained;
    bool busy = connection->caller.in_flight > 0 || connection->unsent > 0;

    if (is_closing(connection)) {
        return;
    }
    if (connection->drained && !busy) {
        hang_up(connection, NULL);
        return;
    }
    seat_stir(&connection->caller.seat, busy ? SEAT_BUSY : use_while_nothing_is_due(connection));
    if (paused != connection->paused) {
        int result = paused ? uv_read_stop(&connection->stream)
                            : uv_read_start(&connection->stream, lend_buffer, on_read);
        if (result != 0) {
            hang_up(connection, uv_strerror(result));
            return;
        }
        connection->paused = paused;
    }
    if (!connection->drained) {
        set_watch(connection, &connection->reading,
                  !paused && framing_is_partway(&connection->framing));
    }
    set_watch(connection, &connection->writing, connection->unsent > 0);
}

/* `sign` is 1 or -1. A worker's reply counts as in flight until the client has taken it. */
static void count_unsent(struct connection *connection, const struct reply *reply, int sign)
{
    struct connections *connections = &connection->server->connections;
    size_t heap = sizeof(struct parcel) + (reply->heap ? reply->size : 0);

    connection->caller.in_flight += reply->slot ? sign : 0;
    connection->unsent += sign;
    connections->unsent += sign;
    connection->unsent_heap += sign * heap;
    connections->unsent_heap += sign * heap;
}

/* One read may hold a hundred requests, each with a long answer. */
static void withhold(struct connection *connection, const char *bytes, size_t size)
{
    connection->withheld = malloc(size);
    if (!connection->withheld) {
        hang_up(connection, "out of memory");
        return;
    }
    memcpy(connection->withheld, bytes, size);
    connection->withheld_size = size;
}

static void take_withheld(struct connection *connection)
{
    char *bytes = connection->withheld;

    connection->withheld = NULL;
    if (bytes) {
        take_scratch(connection, bytes, connection->withheld_size);
    }
    free(bytes);
}

static void on_written(uv_write_t *write, int status)
{
    struct connection *connection = write->handle->data;
    struct parcel *parcel = (struct parcel *)write;

    count_unsent(connection, &parcel->reply, -1);
    reply_release(&parcel->reply);
    free(parcel);
    if (status != 0) {
        hang_up(connection, uv_strerror(status));
    }
    set_watch(connection, &connection->writing, false);
    take_withheld(connection);
    settle(connection);
}

static int queue_rest(struct connection *connection, const char *header, size_t header_size,
                      struct reply *reply, size_t sent)
{
    struct parcel *parcel = malloc(sizeof *parcel);
    size_t header_sent = size_min(sent, header_size);

    if (!parcel) {
        return UV_ENOMEM;
    }
    memcpy(parcel->header, header, header_size);
    uv_buf_t rest[] = {
        {parcel->header + header_sent, header_size - header_sent},
        {(char *)reply->data + (sent - header_sent), reply->size - (sent - header_sent)},
    };
    int result = uv_write(&parcel->write, &connection->stream, rest, COUNT_OF(rest), on_written);
    if (result != 0) {
        free(parcel);
        return result;
    }
    connection->bytes_queued += rest[0].len + rest[1].len;
    count_unsent(connection, reply, 1);
    parcel->reply = *reply;
    *reply = (struct reply){0};
    return 0;
}

static void transmit(struct connection *connection, const char *header, size_t header_size,
                     struct reply reply)
{
    uv_buf_t whole[] = {{(char *)header, header_size}, {(char *)reply.data, reply.size}};
    int result = is_closing(connection) ? UV_EPIPE
                                        : uv_try_write(&connection->stream, whole, COUNT_OF(whole));

    if (result == UV_EAGAIN || (result >= 0 && (size_t)result < header_size + reply.size)) {
        result = queue_rest(connection, header, header_size, &reply, result > 0 ? result : 0);
    }
    if (result < 0) {
        hang_up(connection, uv_strerror(result));
    }
    reply_release(&reply);
    settle(connection);
}

static void deliver(struct caller *caller, const struct route *route, struct reply reply)
{
    struct connection *connection = (struct connection *)caller;
    char header[FRAMING_MAX_HEADER];
    opd_error error;

    if (reply.heap && reply.size > OWN_BACKLOG &&
        connection->server->connections.unsent_heap > MOST_BACKLOG) {
        reply_release(&reply);
        opd_error_set(&error, OPD_OVERLOADED,
                      "clients have left %d bytes of answers like this one unread; retry later",
                      MOST_BACKLOG);
        caller_refuse(caller, route, &error);
        return;
    }
    size_t size = framing_header(&connection->framing, route, reply.size, header);
    size_t ahead = connection->probed;

    connection->probed = false;
    transmit(connection, header + ahead, size - ahead, reply);
}

/* Answers the frame that is arriving, whose rest will be discarded. */
static void refuse(struct connection *connection, struct counters *counters, const opd_error *error)
{
    call_free(connection->incoming);
    connection->incoming = NULL;
    count_answer(counters ? counters : &connection->server->models.ledger.unrouted, error->status,
                 0);
    caller_refuse(&connection->caller, &connection->framing.route, error);
}

/* Where the body's next bytes go; NULL if nowhere. */
static char *body_space(struct connection *connection, size_t *size)
{
    opd_error error;
    char *space = connection->incoming ? call_space(connection->incoming, size, &error) : NULL;

    if (connection->incoming && !space) {
        refuse(connection, NULL, &error);
    }
    return space;
}

/* Refuses a long message by its first bytes if it is bound for a full queue. */
static void screen(struct connection *connection, size_t fresh_bytes)
{
    const struct call *call = connection->incoming;
    opd_error error;

    if (!call || call->received < ADMISSION_PREFIX ||
        call->received - fresh_bytes >= ADMISSION_PREFIX) {
        return;
    }
    const struct lane *full =
        admission_screen(connection->server, &connection->caller, call->message, &error);
    if (full) {
        refuse(connection, full->counters, &error);
    }
}

static void take_body(struct connection *connection, size_t size)
{
    struct call *call = connection->incoming;

    if (call) {
        call_fill(call, size);
    }
    if (!framing_advance(&connection->framing, size)) {
        screen(connection, size);
        /* Making room here keeps refusals out of libuv's allocation callback. */
        (void)body_space(connection, &size);
        return;
    }
    set_watch(connection, &connection->reading, false);
    connection->incoming = NULL;
    if (call) {
        call_submit(call, &connection->caller, &connection->framing.route);
    }
}

static bool has_left(const struct connection *connection)
{
    struct pollfd peer = {0};

    return uv_fileno(&connection->handle, &peer.fd) != 0 || poll(&peer, 1, 0) > 0;
}

/* Over TCP, a client that has gone looks like one that has only shut its sending side, until a byte
 * draws a reset from it. Every frame there starts with a zero, so that of a reply which is due can
 * go ahead. */
static void check_departure(uv_timer_t *timer)
{
    struct connection *connection = timer->data;
    uv_buf_t zero = {(char *)"", 1};

    if (!connection->framing.ipc && !connection->probed && connection->unsent == 0 &&
        !TAILQ_EMPTY(&connection->caller.calls)) {
        connection->probed = uv_try_write(&connection->stream, &zero, 1) == 1;
    }
    if (has_left(connection)) {
        hang_up(connection, NULL);
    }
}

/* Replies that are due still go out. */
static void stop_reading(struct connection *connection)
{
    call_free(connection->incoming);
    connection->incoming = NULL;
    connection->drained = true;
    (void)uv_timer_start(&connection->reading.timer, check_departure, DEPARTURE_CHECK_MS,
                         DEPARTURE_CHECK_MS);
    check_departure(&connection->reading.timer);
}

static void take_scratch(struct connection *connection, const char *bytes, size_t size)
{
    struct framing *framing = &connection->framing;
    opd_error error;

    while (size > 0 && !is_closing(connection)) {
        if (framing->state != FRAMING_BODY && is_clogged(connection)) {
            withhold(connection, bytes, size);
            return;
        }
        if (framing->state != FRAMING_BODY) {
            size_t taken = framing_feed(framing, bytes, size);

            bytes += taken;
            size -= taken;
            if (framing->state == FRAMING_BROKEN) {
                log_debug("closing a connection: %s", framing->fault);
                stop_reading(connection);
            }
            if (framing->state != FRAMING_BODY) {
                return;
            }
            connection->incoming =
                call_new(connection->server, &connection->caller, framing->left, &error);
            if (!connection->incoming) {
                refuse(connection, NULL, &error);
            }
        }
        size_t room = SIZE_MAX;
        char *space = body_space(connection, &room);
        size_t part = size_min(size_min(size, room), framing->left);

        if (space) {
            memcpy(space, bytes, part);
        }
        take_body(connection, part);
        bytes += part;
        size -= part;
    }
}

static void lend_buffer(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer)
{
    static char discarded[256 << 10];
    struct connection *connection = handle->data;
    struct connections *connections = &connection->server->connections;
    size_t size = sizeof discarded;
    int64_t now_ns = clock_ns();

    (void)suggested;
    /* libuv reads again for as long as it fills the buffer. Without one, it goes on to others. */
    if (connection->turn_end_ns == 0) {
        connection->turn_end_ns = now_ns + LONGEST_TURN_NS;
    } else if (now_ns > connection->turn_end_ns) {
        *buffer = (uv_buf_t){0};
        return;
    }
    if (connection->framing.state != FRAMING_BODY) {
        *buffer = (uv_buf_t){connections->scratch, sizeof connections->scratch};
        return;
    }
    char *space = body_space(connection, &size);
    size = size_min(size_min(size, LONGEST_READ), connection->framing.left);
    *buffer = (uv_buf_t){space ? space : discarded, size};
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer)
{
    struct connection *connection = stream->data;

    if (size < (ssize_t)buffer->len) {
        connection->turn_end_ns = 0;
    }
    if (size == UV_ENOBUFS || (size > 0 && connection->dismissed)) {
        return;
    }
    if (size == UV_EOF) {
        stop_reading(connection);
    } else if (size < 0) {
        hang_up(connection, uv_strerror((int)size));
    } else if (buffer->base == connection->server->connections.scratch) {
        connection->bytes_read += (size_t)size;
        take_scratch(connection, buffer->base, (size_t)size);
    } else if (size > 0) {
        connection->bytes_read += (size_t)size;
        take_body(connection, (size_t)size);
    }
    settle(connection);
}

static void evict(void *connection)
{
    hang_up(connection, NULL);
}

void connection_accept(struct server *server, uv_stream_t *listener)
{
    struct connection *connection = calloc(1, sizeof *connection);
    bool ipc = listener->type == UV_NAMED_PIPE;

    if (!connection) {
        /* libuv would never offer a client on this listener again. */
        log_error("out of memory while accepting a client");
        server_abort(server);
        return;
    }
    connection->server = server;
    connection->paused = true;
    caller_init(&connection->caller, deliver);
    framing_init(&connection->framing, ipc);
    (void)(ipc ? uv_pipe_init(&server->loop, &connection->pipe, 0)
               : uv_tcp_init(&server->loop, &connection->tcp));
    (void)uv_timer_init(&server->loop, &connection->reading.timer);
    (void)uv_timer_init(&server->loop, &connection->writing.timer);
    connection->handle.data = connection;
    connection->reading.timer.data = connection;
    connection->writing.timer.data = connection;
    connection->open_handles = 3;
    LIST_INSERT_HEAD(&server->connections.all, connection, link);

    if (uv_accept(listener, &connection->stream) != 0 ||
        !seat_take(&connection->caller.seat, &server->seats, evict, connection)) {
        hang_up(connection, NULL);
        return;
    }
    uv_os_fd_t descriptor;
    connection->caller.admin =
        uv_fileno(&connection->handle, &descriptor) == 0 && access_trusts_peer(descriptor);
    if (!ipc) {
        (void)uv_tcp_nodelay(&connection->tcp, 1);
        (void)uv_tcp_keepalive(&connection->tcp, 1, 60);
    }
    transmit(connection, framing_greeting, sizeof framing_greeting, (struct reply){.data = ""});
}

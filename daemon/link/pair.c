#include "daemon/link/pair.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/clock.h"
#include "daemon/base/size.h"
#include "daemon/link/tls.h"

enum {
    IPC_DATA = 1, /* over ipc, this byte comes before a frame's length */
    HEARTBEATS_PER_TIMEOUT = 5,
    LEAST_INPUT = 32 << 10,
    KEPT_BYTES = 4 * LINK_CHUNK,        /* a larger buffer is freed once it is empty */
    FULL_OUTPUT = 2 * LINK_CHUNK,       /* a coupled connection stops reading */
    MOST_OUTPUT = 4 * LINK_MAX_MESSAGE, /* against a peer that asks, and reads no answers */
    READS_PER_TURN = 16,                /* before the loop attends to others */
};

#define CLOSED "the connection was closed"
#define CANNOT_CONNECT "cannot connect: %s"
#define CANNOT_QUEUE "there is no memory for what is still to be sent"

static const char greeting[8] = {0, 'S', 'P', 0, 0, 0x10, 0, 0};

/* The bytes from `start` to `end` wait to be sent, or to be parsed. */
struct byte_queue {
    char *data;
    size_t start;
    size_t end;
    size_t capacity;
};

struct pair {
    const struct pair_events *events;
    void *context;
    struct tls_session *tls;
    struct pair *coupled;
    int descriptor; /* -1 until `poll` has one */
    enum pair_stage stage;
    opd_error failure; /* for the timer to report */
    bool ended;
    bool awaits_writable;
    struct byte_queue input;
    struct byte_queue output;
    size_t input_due; /* the size of the frame that is arriving, once it is known */
    int64_t timeout_ms;
    int64_t heard_ns;

    uv_poll_t poll;
    int polled_events;
    uv_timer_t timer;
    unsigned open_handles;
};

static size_t queue_size(const struct byte_queue *queue)
{
    return queue->end - queue->start;
}

/* Makes space for `size` bytes behind `end`. */
static bool queue_reserve(struct byte_queue *queue, size_t size)
{
    if (size > queue->capacity - queue->end && queue->start > 0) {
        memmove(queue->data, queue->data + queue->start, queue_size(queue));
        queue->end -= queue->start;
        queue->start = 0;
    }
    if (size > queue->capacity - queue->end) {
        size_t capacity = queue->end + size_max(size, queue->end / 2);
        char *data = realloc(queue->data, capacity);

        if (!data) {
            return false;
        }
        queue->data = data;
        queue->capacity = capacity;
    }
    return true;
}

static void queue_append(struct byte_queue *queue, const void *data, size_t size)
{
    memcpy(queue->data + queue->end, data, size);
    queue->end += size;
}

static void queue_consume(struct byte_queue *queue, size_t size)
{
    queue->start += size;
    if (queue->start == queue->end && queue->capacity > KEPT_BYTES) {
        free(queue->data);
        *queue = (struct byte_queue){0};
    }
}

static bool can_send(const struct pair *pair)
{
    return !pair->ended && !pair->failure.status;
}

static bool may_read(const struct pair *pair)
{
    const struct pair *other = pair->coupled;

    return !other || !can_send(other) || queue_size(&other->output) < FULL_OUTPUT;
}

static int wanted_events(const struct pair *pair)
{
    if (!can_send(pair)) {
        return 0;
    }
    if (pair->stage < PAIR_GREETING) {
        bool writes = pair->stage == PAIR_CONNECTING || tls_wants_to_write(pair->tls);

        return writes ? UV_WRITABLE : UV_READABLE;
    }
    return (may_read(pair) ? UV_READABLE : 0) |
           (queue_size(&pair->output) > 0 || pair->awaits_writable ? UV_WRITABLE : 0);
}

static void on_poll(uv_poll_t *poll, int status, int events);

/* Each change costs system calls. Takes NULL. */
static void update_poll(struct pair *pair)
{
    if (pair && pair->descriptor >= 0 && pair->polled_events != wanted_events(pair)) {
        pair->polled_events = wanted_events(pair);
        (void)uv_poll_start(&pair->poll, pair->polled_events, on_poll);
    }
}

static void update_polls(struct pair *pair)
{
    update_poll(pair);
    update_poll(pair->coupled);
}

static void end(struct pair *pair, const opd_error *error)
{
    if (!pair->ended) {
        pair->ended = true;
        (void)uv_timer_stop(&pair->timer);
        update_polls(pair);
        pair->events->lost(pair->context, pair->stage, error);
    }
}

/* Sending. */

/* Here and in read_some(), `*done` is 0 if the socket would block. */
static opd_status write_some(struct pair *pair, size_t *done, opd_error *error)
{
    const char *data = pair->output.data + pair->output.start;

    if (pair->tls) {
        return tls_write(pair->tls, data, queue_size(&pair->output), done, error);
    }
    ssize_t size = send(pair->descriptor, data, queue_size(&pair->output), MSG_NOSIGNAL);
    *done = size > 0 ? (size_t)size : 0;
    return size >= 0 || errno == EAGAIN ? OPD_OK : OPD_FAIL(error, OPD_UNAVAILABLE, CLOSED);
}

static void flush(struct pair *pair)
{
    size_t done = 1;
    opd_error error;

    while (done > 0 && pair->stage >= PAIR_GREETING && can_send(pair) &&
           queue_size(&pair->output) > 0) {
        if (write_some(pair, &done, &error)) {
            pair_fail(pair, error.status, "%s", error.message);
        } else {
            queue_consume(&pair->output, done);
        }
    }
}

void pair_send_bytes(struct pair *pair, const void *data, size_t size)
{
    uint64_t length = htobe64(size);

    if (!can_send(pair)) {
        return;
    }
    if (queue_size(&pair->output) > MOST_OUTPUT ||
        !queue_reserve(&pair->output, 1 + sizeof length + size)) {
        pair_fail(pair, OPD_OVERLOADED, CANNOT_QUEUE);
        return;
    }
    if (!pair->tls) {
        queue_append(&pair->output, &(char){IPC_DATA}, 1);
    }
    queue_append(&pair->output, &length, sizeof length);
    queue_append(&pair->output, data, size);
    flush(pair);
    update_polls(pair);
}

void pair_send(struct pair *pair, struct pack *pack)
{
    if (pack->failed) {
        pair_fail(pair, OPD_OVERLOADED, CANNOT_QUEUE);
    } else {
        pair_send_bytes(pair, pack->data, pack->size);
    }
    pack_fini(pack);
}

void pair_await_writable(struct pair *pair)
{
    pair->awaits_writable = true;
    update_poll(pair);
}

/* Receiving. */

static opd_status deliver(struct pair *pair, const char *data, size_t size, opd_error *error)
{
    struct link_message message;
    opd_status status = message_parse(&message, data, size, error);

    status = status ? status : pair->events->message(pair->context, &message, error);
    message_fini(&message);
    return status;
}

static opd_status take_frames(struct pair *pair, opd_error *error)
{
    struct byte_queue *input = &pair->input;
    uint64_t length;
    size_t header = sizeof length + !pair->tls;

    if (pair->stage == PAIR_GREETING && queue_size(input) >= sizeof greeting) {
        if (memcmp(input->data + input->start, greeting, sizeof greeting) != 0) {
            return OPD_FAIL(error, OPD_UNSUPPORTED, "it does not speak nng's PAIR protocol");
        }
        queue_consume(input, sizeof greeting);
        pair->stage = PAIR_OPEN;
    }
    while (!pair->ended && queue_size(input) >= header) {
        const char *frame = input->data + input->start;

        memcpy(&length, frame + header - sizeof length, sizeof length);
        length = be64toh(length);
        if (!pair->tls && frame[0] != IPC_DATA) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "a frame of no known kind came");
        }
        if (length > LINK_MAX_MESSAGE) {
            return OPD_FAIL(error, OPD_TOO_LARGE,
                            "a frame of %" PRIu64 " bytes came; the limit is %d", length,
                            LINK_MAX_MESSAGE);
        }
        pair->input_due = header + length;
        if (queue_size(input) < pair->input_due) {
            break;
        }
        if (length > 0 && deliver(pair, frame + header, length, error)) {
            return error->status;
        }
        queue_consume(input, pair->input_due);
        pair->input_due = 0;
    }
    return OPD_OK;
}

static opd_status read_some(struct pair *pair, size_t *done, opd_error *error)
{
    struct byte_queue *input = &pair->input;
    size_t space = size_max(size_subtract(pair->input_due, queue_size(input)), LEAST_INPUT);

    if (!queue_reserve(input, space)) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    if (pair->tls) {
        return tls_read(pair->tls, input->data + input->end, space, done, error);
    }
    ssize_t size = recv(pair->descriptor, input->data + input->end, space, 0);
    *done = size > 0 ? (size_t)size : 0;
    return size > 0 || (size < 0 && errno == EAGAIN) ? OPD_OK
                                                     : OPD_FAIL(error, OPD_UNAVAILABLE, CLOSED);
}

/* A read has space for a whole TLS record, so whatever is left over is in the socket, where the
 * poll sees it. */
static void receive(struct pair *pair, unsigned most_reads)
{
    size_t done = 1;
    opd_error error;

    while (most_reads-- > 0 && done > 0 && pair->stage >= PAIR_GREETING && !pair->ended) {
        opd_status status = read_some(pair, &done, &error);

        if (!status && done > 0) {
            pair->input.end += done;
            pair->heard_ns = clock_ns();
            status = take_frames(pair, &error);
        }
        if (status) {
            end(pair, &error);
        }
    }
}

void pair_drain(struct pair *pair)
{
    receive(pair, READS_PER_TURN);
}

/* Connecting and ending. */

static opd_status establish(struct pair *pair, opd_error *error)
{
    bool done = true;
    int cause = 0;

    if (pair->stage == PAIR_CONNECTING) {
        (void)getsockopt(pair->descriptor, SOL_SOCKET, SO_ERROR, &cause,
                         &(socklen_t){sizeof cause});
        if (cause != 0) {
            return OPD_FAIL(error, OPD_UNAVAILABLE, CANNOT_CONNECT, strerror(cause));
        }
        pair->stage = PAIR_HANDSHAKE;
    }
    if (pair->tls && tls_handshake(pair->tls, pair->descriptor, &done, error)) {
        return error->status;
    }
    pair->stage = done ? PAIR_GREETING : PAIR_HANDSHAKE;
    return OPD_OK;
}

static void on_poll(uv_poll_t *poll, int status, int events)
{
    struct pair *pair = poll->data;
    opd_error error;

    if (pair->stage < PAIR_GREETING && establish(pair, &error)) {
        end(pair, &error);
    } else if (status != 0) {
        pair_fail(pair, OPD_UNAVAILABLE, CLOSED);
    } else if (events & UV_READABLE) {
        receive(pair, pair->tls ? READS_PER_TURN : 1);
    }
    flush(pair);
    if (pair->awaits_writable && can_send(pair) && queue_size(&pair->output) == 0) {
        pair->awaits_writable = pair->events->writable(pair->context);
    }
    update_polls(pair);
}

/* It reads first: a peer that hangs up may have said why, and it may be this loop that stalled. */
static void on_timer(uv_timer_t *timer)
{
    struct pair *pair = timer->data;

    if (may_read(pair)) {
        pair_drain(pair);
    }
    int64_t left_ms = pair->timeout_ms - (clock_ns() - pair->heard_ns) / NS_PER_MS;
    if (!pair->failure.status && left_ms <= 0) {
        opd_error_set(&pair->failure, OPD_DEADLINE_EXCEEDED, "nothing was heard for %" PRId64 " ms",
                      pair->timeout_ms);
    }
    if (!can_send(pair)) {
        end(pair, &pair->failure);
        return;
    }
    size_t period_ms = (size_t)pair->timeout_ms / HEARTBEATS_PER_TIMEOUT + 1;
    (void)uv_timer_start(timer, on_timer, size_min(period_ms, (size_t)left_ms), 0);
    if (queue_size(&pair->output) == 0) {
        pair_send_bytes(pair, "", 0);
    }
}

void pair_set_timeout(struct pair *pair, int64_t timeout_ms)
{
    pair->timeout_ms = timeout_ms;
    if (can_send(pair)) {
        (void)uv_timer_start(&pair->timer, on_timer, (uint64_t)timeout_ms / HEARTBEATS_PER_TIMEOUT,
                             0);
    }
}

void pair_fail(struct pair *pair, opd_status status, const char *format, ...)
{
    va_list arguments;

    if (can_send(pair)) {
        va_start(arguments, format);
        (void)vsnprintf(pair->failure.message, sizeof pair->failure.message, format, arguments);
        va_end(arguments);
        pair->failure.status = status;
        (void)uv_timer_start(&pair->timer, on_timer, 0, 0);
        update_polls(pair);
    }
}

void pair_adopt(struct pair *pair, int descriptor)
{
    int result = uv_poll_init(pair->timer.loop, &pair->poll, descriptor);

    if (result != 0) {
        (void)close(descriptor);
        pair_fail(pair, OPD_UNAVAILABLE, CANNOT_CONNECT, strerror(-result));
        return;
    }
    if (pair->tls) {
        (void)setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    }
    pair->descriptor = descriptor;
    pair->poll.data = pair;
    pair->open_handles++;
    update_poll(pair);
}

void pair_connect(struct pair *pair, const struct sockaddr *address, socklen_t size)
{
    int descriptor = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (descriptor >= 0 && (connect(descriptor, address, size) == 0 || errno == EINPROGRESS)) {
        pair_adopt(pair, descriptor);
        return;
    }
    pair_fail(pair, OPD_UNAVAILABLE, CANNOT_CONNECT, strerror(errno));
    if (descriptor >= 0) {
        (void)close(descriptor);
    }
}

struct pair *pair_new(uv_loop_t *loop, struct tls_session *tls, const struct pair_events *events,
                      void *context)
{
    struct pair *pair = calloc(1, sizeof *pair);

    if (!pair || !queue_reserve(&pair->output, sizeof greeting)) {
        tls_session_free(tls);
        free(pair);
        return NULL;
    }
    queue_append(&pair->output, greeting, sizeof greeting);
    pair_set_events(pair, events, context);
    pair->tls = tls;
    pair->descriptor = -1;
    pair->heard_ns = clock_ns();
    (void)uv_timer_init(loop, &pair->timer);
    pair->timer.data = pair;
    pair->open_handles = 1;
    return pair;
}

void pair_set_events(struct pair *pair, const struct pair_events *events, void *context)
{
    pair->events = events;
    pair->context = context;
}

void pair_couple(struct pair *pair, struct pair *other)
{
    pair->coupled = other;
    other->coupled = pair;
}

static void on_closed(uv_handle_t *handle)
{
    struct pair *pair = handle->data;

    if (--pair->open_handles == 0) {
        free(pair->input.data);
        free(pair->output.data);
        free(pair);
    }
}

void pair_close(struct pair *pair)
{
    if (!pair) {
        return;
    }
    pair->ended = true;
    if (pair->coupled) {
        pair->coupled->coupled = NULL;
        update_poll(pair->coupled);
        pair->coupled = NULL;
    }
    if (pair->descriptor >= 0) {
        uv_close((uv_handle_t *)&pair->poll, on_closed);
        (void)close(pair->descriptor);
        pair->descriptor = -1;
    }
    uv_close((uv_handle_t *)&pair->timer, on_closed);
    tls_session_free(pair->tls);
    pair->tls = NULL;
}

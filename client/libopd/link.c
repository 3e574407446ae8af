#include "client/libopd/link.h"

#include "proto/msgpack/pack.h"

#include <endian.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum {
    GREETING_SIZE = 8,
    IPC_DATA = 1,
    LENGTH_AT = 1,
    ID_AT = LENGTH_AT + sizeof(uint64_t),
    FRAMES_PER_WRITE = 64,
    CANCEL_CAPACITY = 64,
    LEAST_INPUT = 64 << 10,
    MOST_IDLE_INPUT = 16 << 20,
};

static const char own_greeting[GREETING_SIZE] = {0, 'S', 'P', 0, 0, 0x30, 0, 0};
static const char daemon_greeting[GREETING_SIZE] = {0, 'S', 'P', 0, 0, 0x31, 0, 0};

static struct frame *frame_of_size(size_t size)
{
    struct frame *frame = malloc(sizeof *frame + size);

    if (frame) {
        *frame = (struct frame){.size = size};
    }
    return frame;
}

struct frame *frame_new(size_t message_size)
{
    return message_size > SIZE_MAX / 2 ? NULL : frame_of_size(FRAME_HEAD_SIZE + message_size);
}

/* Puts a copy of the bytes before every frame that waits. */
static bool send_first(struct client_link *link, const char *bytes, size_t size)
{
    struct frame *frame = frame_of_size(size);

    if (frame) {
        memcpy(frame->data, bytes, size);
        frame->owned = true;
        TAILQ_INSERT_HEAD(&link->unsent, frame, entry);
    }
    return frame != NULL;
}

static void dequeue(struct client_link *link, struct frame *frame)
{
    TAILQ_REMOVE(&link->unsent, frame, entry);
    frame->queued = false;
    if (frame->owned) {
        free(frame);
    }
}

/* A frame on tcp has no type. */
static size_t head_start(const struct client_link *link)
{
    return link->endpoint->ipc ? 0 : LENGTH_AT;
}

/* The daemon answers what it has whole and then closes, which is how the link ends. */
static void stop_writing(struct client_link *link)
{
    link->write_closed = true;
    (void)shutdown(link->watch.fd, SHUT_WR);
}

/* Returns whether the socket took all that it was offered. */
static bool write_some(struct client_link *link)
{
    struct iovec parts[FRAMES_PER_WRITE];
    struct msghdr message = {.msg_iov = parts};
    struct frame *frame = TAILQ_FIRST(&link->unsent);

    for (; frame && message.msg_iovlen < FRAMES_PER_WRITE; frame = TAILQ_NEXT(frame, entry)) {
        parts[message.msg_iovlen++] =
            (struct iovec){frame->data + frame->start, frame->size - frame->start};
    }
    ssize_t sent = sendmsg(link->watch.fd, &message, MSG_NOSIGNAL);
    if (sent < 0) {
        if (errno != EAGAIN && errno != EINTR) {
            stop_writing(link);
        }
        return false;
    }
    frame = TAILQ_FIRST(&link->unsent);
    for (size_t i = 0, left = (size_t)sent; frame && i < message.msg_iovlen; i++) {
        struct frame *next = TAILQ_NEXT(frame, entry);

        if (left < parts[i].iov_len) {
            frame->start += left;
            return false;
        }
        left -= parts[i].iov_len;
        dequeue(link, frame);
        frame = next;
    }
    return true;
}

static bool has_output(const struct client_link *link)
{
    return !link->write_closed && !TAILQ_EMPTY(&link->unsent);
}

static bool flush(struct client_link *link)
{
    while (has_output(link) && write_some(link)) {
    }
    return watch_for(&link->watch, has_output(link) ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

static opd_status lost(const struct client_link *link, const char *why, opd_error *error)
{
    return OPD_FAIL(error, OPD_UNAVAILABLE, "lost the connection to %s: %s", link->endpoint->url,
                    why);
}

static opd_status continue_dialing(struct client_link *link, opd_error *error)
{
    opd_status status = dial_advance(&link->dial, link->endpoint, &link->watch, error);

    if (status == OPD_OK && link->dial.connected &&
        (!send_first(link, own_greeting, sizeof own_greeting) || !flush(link))) {
        return lost(link, strerror(errno), error);
    }
    return status;
}

opd_status link_init(struct client_link *link, const struct client_endpoint *endpoint, int epoll,
                     uint64_t key, opd_error *error)
{
    *link =
        (struct client_link){.endpoint = endpoint, .watch = {.epoll = epoll, .key = key, .fd = -1}};
    TAILQ_INIT(&link->unsent);
    return continue_dialing(link, error);
}

void link_fini(struct client_link *link)
{
    for (struct frame *frame = TAILQ_FIRST(&link->unsent), *next; frame; frame = next) {
        next = TAILQ_NEXT(frame, entry);
        dequeue(link, frame);
    }
    watch_close(&link->watch);
    dial_fini(&link->dial);
    free(link->input);
}

/* `ahead` is the frame that it follows, or NULL if none waits. */
static void send_after(struct client_link *link, struct frame *ahead, struct frame *frame,
                       uint32_t id)
{
    uint64_t length = htobe64(frame->size - ID_AT);
    uint32_t word = htobe32(id | ~(uint32_t)FRAME_ID_MASK);

    frame->data[0] = IPC_DATA;
    memcpy(frame->data + LENGTH_AT, &length, sizeof length);
    memcpy(frame->data + ID_AT, &word, sizeof word);
    frame->start = head_start(link);
    frame->queued = true;
    if (ahead) {
        TAILQ_INSERT_AFTER(&link->unsent, ahead, frame, entry);
        return;
    }
    TAILQ_INSERT_HEAD(&link->unsent, frame, entry);
    if (link->dial.connected && !flush(link)) {
        stop_writing(link);
    }
}

void link_send(struct client_link *link, struct frame *frame, uint32_t id)
{
    send_after(link, TAILQ_LAST(&link->unsent, frame_list), frame, id);
}

void link_withdraw(struct client_link *link, struct frame *frame)
{
    if (!frame->queued) {
        return;
    }
    TAILQ_REMOVE(&link->unsent, frame, entry);
    frame->queued = false;
    /* A frame that has begun must end, for the sake of those behind it. */
    if (frame->start > head_start(link) && !link->write_closed &&
        !send_first(link, frame->data + frame->start, frame->size - frame->start)) {
        stop_writing(link);
    }
}

void link_cancel(struct client_link *link, struct frame *frame, uint32_t id)
{
    struct frame *cancel =
        frame->start > head_start(link) || !frame->queued ? frame_new(CANCEL_CAPACITY) : NULL;
    struct pack pack;

    link_withdraw(link, frame);
    if (!cancel) {
        return;
    }
    pack_init_fixed(&pack, cancel->data + FRAME_HEAD_SIZE, CANCEL_CAPACITY);
    pack_map(&pack, NULL);
    pack_int(&pack, "v", PROTOCOL_VERSION);
    pack_string(&pack, "method", "cancel");
    pack_ints(&pack, "ids", 1, &(int64_t){id | ~(uint32_t)FRAME_ID_MASK});
    pack_end(&pack);
    cancel->size = FRAME_HEAD_SIZE + pack.size;
    cancel->owned = true;
    /* It passes the frames that wait, of which only the first can have begun. */
    send_after(link, TAILQ_FIRST(&link->unsent), cancel, id);
}

/* Drops what link_next() has given out, and makes room for the whole of the next frame. */
static bool make_room(struct client_link *link)
{
    size_t needed = link->wanted > LEAST_INPUT ? link->wanted : LEAST_INPUT;

    if (link->taken > 0) {
        link->filled -= link->taken;
        memmove(link->input, link->input + link->taken, link->filled);
        link->taken = 0;
    }
    if (needed > link->capacity || (link->capacity > MOST_IDLE_INPUT && link->filled == 0)) {
        char *input = realloc(link->input, needed);

        if (!input) {
            return false;
        }
        link->input = input;
        link->capacity = needed;
    }
    return true;
}

static opd_status read_some(struct client_link *link, opd_error *error)
{
    if (!make_room(link)) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "out of memory for a reply of %zu bytes",
                        link->wanted);
    }
    ssize_t size =
        recv(link->watch.fd, link->input + link->filled, link->capacity - link->filled, 0);
    if (size == 0) {
        return lost(link, "the other side closed it", error);
    }
    if (size < 0) {
        return errno == EAGAIN || errno == EINTR ? OPD_OK : lost(link, strerror(errno), error);
    }
    link->filled += (size_t)size;
    return OPD_OK;
}

opd_status link_advance(struct client_link *link, uint32_t events, opd_error *error)
{
    if (!link->dial.connected) {
        return continue_dialing(link, error);
    }
    if ((events & EPOLLOUT) && !flush(link)) {
        return lost(link, strerror(errno), error);
    }
    return events == EPOLLOUT ? OPD_OK : read_some(link, error);
}

static opd_status take_greeting(struct client_link *link, opd_error *error)
{
    size_t size = link->filled < GREETING_SIZE ? link->filled : GREETING_SIZE;

    if (size > 0 && memcmp(link->input, daemon_greeting, size) != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE,
                        "what listens at %s does not speak opd's protocol; expected an address "
                        "that opd was given with --listen",
                        link->endpoint->url);
    }
    link->greeted = size == GREETING_SIZE;
    link->taken = link->greeted ? GREETING_SIZE : 0;
    return OPD_OK;
}

opd_status link_next(struct client_link *link, struct received_frame *received, opd_error *error)
{
    opd_status status = link->greeted ? OPD_OK : take_greeting(link, error);
    size_t head_size = FRAME_HEAD_SIZE - head_start(link);
    size_t held = link->filled - link->taken;
    char head[FRAME_HEAD_SIZE] = {IPC_DATA};
    uint64_t length;
    uint32_t word;

    *received = (struct received_frame){0};
    link->wanted = 0;
    if (!link->greeted || held < head_size) {
        return status;
    }
    memcpy(head + head_start(link), link->input + link->taken, head_size);
    memcpy(&length, head + LENGTH_AT, sizeof length);
    memcpy(&word, head + ID_AT, sizeof word);
    length = be64toh(length);
    word = be32toh(word);
    if (head[0] != IPC_DATA || length < sizeof word || length > UINT32_MAX ||
        word <= FRAME_ID_MASK) {
        return OPD_FAIL(error, OPD_INTERNAL, "malformed reply: %s sent something that is no frame",
                        link->endpoint->url);
    }
    link->wanted = head_size + length - sizeof word;
    if (held >= link->wanted) {
        *received = (struct received_frame){
            .id = word & FRAME_ID_MASK,
            .message = link->input + link->taken + head_size,
            .size = link->wanted - head_size,
        };
        link->taken += link->wanted;
    }
    return OPD_OK;
}

bool link_is_stale(const struct client_link *link)
{
    struct pollfd peer = {.fd = link->watch.fd, .events = POLLRDHUP};

    return link->dial.connected && poll(&peer, 1, 0) > 0;
}

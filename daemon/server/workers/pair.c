#include "daemon/server/workers/pair.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/base/size.h"
#include "proto/channel.h"

enum {
    IPC_DATA = 1,
    HEADER_SIZE = 1 + sizeof(uint64_t),
};

static const char greeting[8] = {0, 'S', 'P', 0, 0, 0x10, 0, 0};

struct outgoing {
    uv_write_t write;
    char header[HEADER_SIZE];
    struct pack pack;
    STAILQ_ENTRY(outgoing) link;
};

struct pair {
    uv_pipe_t pipe;
    const struct pair_events *events;
    void *context;
    bool dialled;
    bool greeted;
    bool ended;
    STAILQ_HEAD(, outgoing) waiting; /* until it is dialled */

    /* What is being read: the greeting, a header, or else `body`. */
    char header[HEADER_SIZE];
    char *body;
    size_t size;
    size_t filled;
};

struct pair *pair_new(uv_loop_t *loop, const struct pair_events *events, void *context)
{
    struct pair *pair = malloc(sizeof *pair);

    if (pair) {
        *pair = (struct pair){.events = events, .context = context, .size = sizeof greeting};
        STAILQ_INIT(&pair->waiting);
        (void)uv_pipe_init(loop, &pair->pipe, 0);
        pair->pipe.data = pair;
    }
    return pair;
}

static void outgoing_free(struct outgoing *outgoing)
{
    pack_fini(&outgoing->pack);
    free(outgoing);
}

static void on_closed(uv_handle_t *handle)
{
    struct pair *pair = handle->data;

    for (struct outgoing *outgoing = STAILQ_FIRST(&pair->waiting), *next; outgoing;
         outgoing = next) {
        next = STAILQ_NEXT(outgoing, link);
        outgoing_free(outgoing);
    }
    free(pair->body);
    free(pair);
}

void pair_close(struct pair *pair)
{
    if (pair) {
        pair->ended = true;
        uv_close((uv_handle_t *)&pair->pipe, on_closed);
    }
}

static void end(struct pair *pair, const char *fault)
{
    if (!pair->ended) {
        pair->ended = true;
        (void)uv_read_stop((uv_stream_t *)&pair->pipe);
        pair->events->lost(pair->context, fault);
    }
}

static void on_written(uv_write_t *write, int status)
{
    struct pair *pair = write->handle->data;

    outgoing_free((struct outgoing *)write);
    if (status != 0) {
        pair_drain(pair);
        end(pair, NULL);
    }
}

static int flush(struct pair *pair)
{
    int result = 0;

    while (result == 0 && pair->dialled && !STAILQ_EMPTY(&pair->waiting)) {
        struct outgoing *outgoing = STAILQ_FIRST(&pair->waiting);
        uv_buf_t parts[] = {{outgoing->header, HEADER_SIZE},
                            {outgoing->pack.data, outgoing->pack.size}};

        STAILQ_REMOVE_HEAD(&pair->waiting, link);
        result = uv_write(&outgoing->write, (uv_stream_t *)&pair->pipe, parts, COUNT_OF(parts),
                          on_written);
        if (result != 0) {
            outgoing_free(outgoing);
        }
    }
    return result;
}

int pair_send(struct pair *pair, struct pack *pack)
{
    struct outgoing *outgoing = pack->failed ? NULL : malloc(sizeof *outgoing);
    uint64_t length = htobe64(pack->size);

    if (!outgoing) {
        pack_fini(pack);
        return UV_ENOMEM;
    }
    *outgoing = (struct outgoing){.header = {IPC_DATA}, .pack = *pack};
    pack_init(pack);
    memcpy(outgoing->header + 1, &length, sizeof length);
    STAILQ_INSERT_TAIL(&pair->waiting, outgoing, link);
    return flush(pair);
}

static void take_header(struct pair *pair)
{
    uint64_t length;

    memcpy(&length, pair->header + 1, sizeof length);
    length = be64toh(length);
    if (pair->header[0] != IPC_DATA || length == 0 || length > CHANNEL_MAX_MESSAGE) {
        end(pair, "a frame is malformed, or too long");
        return;
    }
    pair->size = length;
    pair->body = malloc(length);
    if (!pair->body) {
        end(pair, strerror(ENOMEM));
    }
}

static void advance(struct pair *pair, size_t count)
{
    char *body = pair->body;
    size_t size = pair->size;

    pair->filled += count;
    if (pair->filled < size) {
        return;
    }
    pair->filled = 0;
    pair->size = HEADER_SIZE;
    pair->body = NULL;
    if (body) {
        pair->events->message(pair->context, body, size);
        free(body);
    } else if (pair->greeted) {
        take_header(pair);
    } else if (memcmp(pair->header, greeting, sizeof greeting) == 0) {
        pair->greeted = true;
    } else {
        end(pair, "the greeting is not that of an nng PAIR socket");
    }
}

static uv_buf_t space(struct pair *pair)
{
    return (uv_buf_t){(pair->body ? pair->body : pair->header) + pair->filled,
                      pair->size - pair->filled};
}

static void lend_space(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer)
{
    (void)suggested;
    *buffer = space(handle->data);
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer)
{
    (void)buffer;
    if (size < 0) {
        end(stream->data, NULL);
    } else {
        advance(stream->data, (size_t)size);
    }
}

void pair_drain(struct pair *pair)
{
    uv_os_fd_t descriptor;

    while (!pair->ended && uv_fileno((uv_handle_t *)&pair->pipe, &descriptor) == 0) {
        uv_buf_t buffer = space(pair);
        ssize_t size = recv(descriptor, buffer.base, buffer.len, MSG_DONTWAIT);

        if (size <= 0) {
            return;
        }
        advance(pair, (size_t)size);
    }
}

/* A Unix socket connects at once, and has room for the greeting. */
int pair_dial(struct pair *pair, const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (descriptor < 0) {
        return uv_translate_sys_error(errno);
    }
    (void)snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    bool failed = connect(descriptor, (struct sockaddr *)&address, sizeof address) != 0 ||
                  send(descriptor, greeting, sizeof greeting, MSG_NOSIGNAL) < 0;
    int result = failed ? uv_translate_sys_error(errno) : uv_pipe_open(&pair->pipe, descriptor);
    if (result != 0) {
        (void)close(descriptor);
        return result;
    }
    pair->dialled = true;
    result = uv_read_start((uv_stream_t *)&pair->pipe, lend_space, on_read);
    return result ? result : flush(pair);
}

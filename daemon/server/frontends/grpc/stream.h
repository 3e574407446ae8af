/* One gRPC call, which is an HTTP/2 stream: its headers, its messages both ways, and its status.
 *
 * An event only notes what has happened and marks the stream as changed. streams_update() then
 * decides what follows, outside the callbacks of nghttp2 and of the scheduler. */
#ifndef SERVER_FRONTENDS_GRPC_STREAM_H
#define SERVER_FRONTENDS_GRPC_STREAM_H

#include <nghttp2/nghttp2.h>

#include "daemon/server/frontends/grpc/exchange.h"
#include "daemon/server/frontends/grpc/status.h"

enum {
    LONGEST_HEADERS = 16 << 10, /* of a call, as HTTP/2 counts them */
};

/* What one connection's streams share. The connection sets the first group. */
struct grpc_session {
    struct grpc_client client;
    nghttp2_session *http2;
    size_t window;                              /* of each stream */
    void (*wake)(struct grpc_session *session); /* has streams_update() called soon */

    LIST_HEAD(, grpc_stream) streams;
    size_t stream_count;
    TAILQ_HEAD(, grpc_stream) changed;
    size_t awaited;  /* streams that wait for the client to send or to read */
    size_t progress; /* bytes of messages, both ways; the connection clears it */
    bool watched;    /* a watch may be open; the same */
};

/* NULL if out of memory. */
struct grpc_stream *stream_new(struct grpc_session *session, int32_t id);

/* Cancels what is under way, once nghttp2 has closed it or is gone. */
void stream_free(struct grpc_stream *stream);

/* Names and values are terminated. False if the headers have grown too long. */
bool stream_on_header(struct grpc_stream *stream, const char *name, const char *value);
void stream_on_headers_end(struct grpc_stream *stream);
void stream_on_data(struct grpc_stream *stream, const char *bytes, size_t size);
void stream_on_request_end(struct grpc_stream *stream);

/* Where its next bytes belong, so that they can be read straight to there. Returns how many. */
size_t stream_space(const struct grpc_stream *stream, char **space);

void streams_update(struct grpc_session *session);
void streams_free(struct grpc_session *session);

/* Has all look again at the daemon's phase. */
void streams_touch(struct grpc_session *session);

/* Serves each watch again that last saw another health. False if there is no watch. */
bool streams_repeat_watches(struct grpc_session *session, bool is_warm);

#endif

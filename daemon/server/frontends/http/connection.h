/* One HTTP connection: its place under the limit, its stall timeout, and its departure. */
#ifndef SERVER_HTTP_PEER_H
#define SERVER_HTTP_PEER_H

#include <microhttpd.h>

#include "daemon/server/calls/call.h"

/* What the stall timeout watches. */
enum peer_stage {
    PEER_NEW, /* before its first request line, and so maybe in its TLS handshake */
    PEER_IDLE,
    PEER_SENDING, /* its headers, or its body */
    PEER_WAITING,
    PEER_READING, /* the answer */
};

struct peer {
    struct caller caller; /* first, so that a reply finds the client */
    struct server *server;
    struct MHD_Connection *connection;
    struct exchange *exchange; /* NULL unless a request's headers have come */
    struct identity *identity; /* NULL without TLS */
    int descriptor;

    enum peer_stage stage;
    bool surplus;   /* past the limit on connections: it may ask for health, once */
    bool suspended; /* libmicrohttpd leaves it alone */
    bool left;      /* it closed its side */
    uint64_t idle_since_ms;

    uv_poll_t departure;
    uv_timer_t watch;
    size_t progress; /* bytes of body since the watch last looked */
    unsigned open_handles;
    LIST_ENTRY(peer) link;
};

/* Takes a waiting client from a listener, which is a pipe or a TCP handle. */
void peer_accept(struct server *server, uv_stream_t *listener);

/* NULL if there was no memory for it. */
struct peer *peer_of(struct MHD_Connection *connection);

void peer_enter(struct peer *peer, enum peer_stage stage);

/* From a request's first line to its answer's last byte. */
static inline bool peer_is_busy(const struct peer *peer)
{
    return peer->stage > PEER_IDLE;
}

/* Suspend only from within exchange_on_request(). Resuming has that called again. */
void peer_suspend(struct peer *peer);
void peer_resume(struct peer *peer);

/* For libmicrohttpd. */
void peer_on_connection(void *server, struct MHD_Connection *connection, void **context,
                        enum MHD_ConnectionNotificationCode event);
void *peer_on_request_line(void *unused, const char *uri, struct MHD_Connection *connection);

#endif

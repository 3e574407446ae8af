/* The sockets that clients connect to. */
#ifndef SERVER_CLIENTS_LISTENER_H
#define SERVER_CLIENTS_LISTENER_H

#include <opd/types.h>
#include <sys/queue.h>
#include <uv.h>

#include "daemon/server/clients/endpoint.h"

struct server;

SLIST_HEAD(listeners, listener);

/* Who serves a listener's clients. */
struct front_end {
    const char *tcp_scheme; /* for the log, with its "://" */

    /* Takes a waiting client from a pipe or a TCP handle. */
    void (*accept)(struct server *server, uv_stream_t *listener);
};

/* These add to server->listeners, even on failure. The front end is kept. */

/* For the native protocol. `url` is NULL for this user's socket. */
opd_status listener_open(struct server *server, const char *url, opd_error *error);

/* `place` is HOST:PORT. */
opd_status listener_open_tcp(struct server *server, const char *place,
                             const struct front_end *front_end, opd_error *error);

/* Takes over a listening socket. Opening its path or its port afterwards opens nothing, but picks
 * its front end. Its clients wait until listeners_start_inherited(). */
opd_status listener_inherit(struct server *server, int descriptor, opd_error *error);
opd_status listeners_start_inherited(struct listeners *listeners, opd_error *error);

/* Where the first listener for the native protocol is. */
bool listeners_native_endpoint(const struct listeners *listeners, struct endpoint *endpoint);

/* Also removes the socket files that they made. */
void listeners_close(struct listeners *listeners);

#endif

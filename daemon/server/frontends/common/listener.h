/* The sockets that clients connect to. */
#ifndef SERVER_FRONTENDS_COMMON_LISTENER_H
#define SERVER_FRONTENDS_COMMON_LISTENER_H

#include <opd/types.h>
#include <sys/queue.h>
#include <uv.h>

#include "daemon/server/frontends/common/listen_address.h"

/* Who serves a listener's clients. */
struct listener_owner {
    const char *tcp_scheme; /* for the log, with its "://" */
    /* Takes a waiting client from a pipe or a TCP handle. Fails only if it leaves the client there.
     */
    opd_status (*accept)(void *context, uv_stream_t *listener, opd_error *error);
    void *context;
    /* In place of `accept`, for a library that accepts by itself: takes over a duplicate of the
     * listening socket, unless it fails. */
    opd_status (*adopt)(void *context, int descriptor, const struct listen_address *address,
                        opd_error *error);
};

/* The owner sets the first two, and zeroes the rest. */
struct listeners {
    const struct config *config;
    uv_loop_t *loop;
    LIST_HEAD(, listener) all;
    bool failed; /* one can take no more clients, and the log says why */
};

/* These add to the listeners even on failure, and keep `owner`. */

/* `url` is ipc://PATH or tcp://HOST:PORT. */
opd_status listener_open(struct listeners *listeners, const char *url,
                         const struct listener_owner *owner, opd_error *error);
/* `place` is HOST:PORT. */
opd_status listener_open_tcp(struct listeners *listeners, const char *place,
                             const struct listener_owner *owner, opd_error *error);

/* Takes over a listening socket. Opening its path or its port afterwards opens nothing, but picks
 * its owner. Its clients wait until listeners_start_inherited(). */
opd_status listener_inherit(struct listeners *listeners, int descriptor, opd_error *error);
/* Picks the owner of those that nobody opens. Returns whether any socket was inherited. */
bool listeners_claim_rest(struct listeners *listeners, const struct listener_owner *owner);
void listeners_start_inherited(struct listeners *listeners);

/* For an owner's `accept` that wants a bare socket. *descriptor stays as it is if there is none. */
opd_status listener_take_socket(uv_stream_t *listener, int *descriptor, opd_error *error);

/* Of the handle that an owner's `accept` is given. */
bool listener_address(const uv_stream_t *listener, struct listen_address *address);
/* Where an owner's first listener is. False if it has none. */
bool listeners_find(const struct listeners *listeners, const struct listener_owner *owner,
                    struct listen_address *address);

/* Also removes the socket files that they made. */
void listeners_close(struct listeners *listeners);

#endif

/* The front end for the Open Inference Protocol, on libmicrohttpd.
 *
 *     listener -> peer -> exchange -> route -> call
 *
 * libuv accepts, and libmicrohttpd has no thread: its epoll descriptor is one more handle of the
 * loop. Work that grows with a body's size goes to libuv's thread pool. */
#ifndef SERVER_HTTP_HTTP_H
#define SERVER_HTTP_HTTP_H

#include <sys/queue.h>
#include <uv.h>

#include "daemon/server/clients/listener.h"

/* Zeroed, it takes every function below. */
struct http {
    struct MHD_Daemon *daemon; /* NULL unless it serves */
    struct front_end front_end;
    LIST_HEAD(peer_list, peer) peers;
    size_t surplus;            /* of them, past the limit on connections */
    struct identity *identity; /* for new connections; NULL without TLS */
    unsigned quiet_runs;       /* of libmicrohttpd, since the last sign of progress */

    uv_poll_t poll;
    uv_idle_t soon;
    uv_timer_t later;
    uv_timer_t linger;
};

/* Makes server->http.front_end ready for listeners. */
opd_status http_start(struct server *server, opd_error *error);

/* Reads the certificate again, and logs why if it cannot. */
void http_reload(struct server *server);

/* Has libmicrohttpd run before the loop next sleeps. */
void http_wake(struct http *http);

/* Whether no request is under way, or likely to be on its way. If time alone can change that, the
 * loop wakes when it does. */
bool http_is_idle(struct http *http);

/* Fails the clients' calls and closes them. What their sockets do not take at once is dropped. */
void http_close(struct http *http, const opd_error *error);

#endif

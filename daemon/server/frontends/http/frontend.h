/* The front end for the Open Inference Protocol, on libmicrohttpd (--http).
 *
 *     connection -> request -> router -> route_* -> exchange -> api
 *
 * libuv accepts, and libmicrohttpd has no thread: its epoll descriptor is one more handle of the
 * loop. Work that grows with a body's size goes to libuv's thread pool. */
#ifndef SERVER_FRONTENDS_HTTP_FRONTEND_H
#define SERVER_FRONTENDS_HTTP_FRONTEND_H

#include "daemon/server/frontends/common/frontend.h"

extern const struct frontend_methods http_frontend;

/* A second one, with /metrics for its only route (--metrics). */
extern const struct frontend_methods metrics_frontend;

#endif

/* What a request's method and path ask for. */
#ifndef SERVER_FRONTENDS_HTTP_ROUTER_H
#define SERVER_FRONTENDS_HTTP_ROUTER_H

#include "daemon/server/frontends/http/exchange.h"

opd_status route_find(const char *method, const char *path, struct http_target *target,
                      opd_error *error);

/* Whether the route takes the method. */
bool route_takes(const struct http_route *route, const char *method);

#endif

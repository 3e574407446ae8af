/* A link to a worker on another machine. daemon/remote/trunk.h has what crosses the network. */
#ifndef SERVER_WORKERS_REMOTE_LINK_H
#define SERVER_WORKERS_REMOTE_LINK_H

#include "daemon/server/workers/link.h"

struct server;

/* NULL on failure, and then no event follows. `url` must outlive the link. */
struct link *remote_link_start(struct server *server, const char *url, unsigned id,
                               const struct link_events *events, void *context, opd_error *error);

#endif

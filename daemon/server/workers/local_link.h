/* A link to a worker process that opd runs itself. */
#ifndef SERVER_WORKERS_LOCAL_LINK_H
#define SERVER_WORKERS_LOCAL_LINK_H

#include "daemon/base/quarantine.h"
#include "daemon/server/workers/link.h"

struct server;

struct local_worker {
    unsigned id;
    unsigned slot;      /* no two living workers share one, as they may an id */
    const char *device; /* such as "cuda:0"; NULL for the CPU */
    size_t threads;
    bool retry; /* its last start failed, and has logged what is wrong with the plugins */
    const struct quarantine *quarantine;
};

/* NULL on failure, and then no event follows. */
struct link *local_link_start(struct server *server, const struct local_worker *worker,
                              const struct link_events *events, void *context, opd_error *error);

#endif

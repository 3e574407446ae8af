/* Starts a local worker, or dials a remote one, with the daemon's settings. */
#ifndef SERVER_WORKERS_OPEN_LINK_H
#define SERVER_WORKERS_OPEN_LINK_H

#include "daemon/link/link.h"
#include "daemon/server/workers/worker_context.h"

struct link_target {
    unsigned id;
    bool remote;
    const char *address; /* a remote one's URL; for a local one its device, or NULL for the CPU */

    /* Of a local one. */
    unsigned slot;
    size_t threads;
    bool retry; /* its last start failed */
};

/* NULL on failure, and then no event follows. The address must outlive the link. */
struct worker_link *open_link(const struct worker_context *shared, const struct link_target *target,
                              const struct link_events *events, void *context, opd_error *error);

#endif

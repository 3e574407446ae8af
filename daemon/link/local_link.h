/* A link to a worker process that its owner, opd or the relay, starts and follows itself. */
#ifndef LINK_LOCAL_LINK_H
#define LINK_LOCAL_LINK_H

#include "daemon/link/link.h"
#include "daemon/link/quarantine.h"

/* Nothing here needs to outlive local_link_start(). */
struct local_link_options {
    const char *program;
    const char *const *words; /* its name and flags, up to a NULL; the link adds its own */
    unsigned id;
    bool retry; /* its last start failed, and has logged what is wrong with the plugins */
    const struct quarantine *quarantine;

    /* The worker's socket. nng 1.5 stops accepting after one early disconnect, so the folder must
     * be private. No two living workers share a number, as they may an id. */
    const char *socket_folder;
    int socket_folder_descriptor;
    unsigned socket_number;

    bool shares_memory; /* or else the link sends no payloads, and its owner forwards them */
    int requests_descriptor;
    int replies_descriptor;
};

/* NULL on failure, and then no event follows. */
struct worker_link *local_link_start(uv_loop_t *loop, const struct local_link_options *options,
                                     const struct link_events *events, void *context,
                                     opd_error *error);

#endif

/* A link to a worker on another machine, through the relay there. */
#ifndef LINK_REMOTE_LINK_H
#define LINK_REMOTE_LINK_H

#include "daemon/link/link.h"
#include "daemon/link/tls.h"

/* The texts must outlive the link. */
struct remote_link_options {
    const char *url;
    struct tls_files files;
    unsigned id;
    size_t timeout_ms; /* of silence */
    size_t start_timeout_ms;
    size_t max_request_bytes;
};

/* Checks the address and the files, and touches no network. */
opd_status remote_link_check(const char *url, const struct tls_files *files, opd_error *error);

/* NULL on failure, and then no event follows. */
struct worker_link *remote_link_start(uv_loop_t *loop, const struct remote_link_options *options,
                                      const struct link_events *events, void *context,
                                      opd_error *error);

#endif

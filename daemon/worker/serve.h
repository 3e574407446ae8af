/* The worker's end of the link: its one nng socket, on which all its work arrives. */
#ifndef WORKER_SERVE_H
#define WORKER_SERVE_H

#include "daemon/worker/jobs/worker.h"

struct serve_options {
    const char *url;
    bool shared_memory; /* daemon/link/messages.h names the descriptors */
    bool parent_socket;
};

/* Answers messages until the parent socket closes, or for ever if there is none. */
opd_status worker_serve(struct worker_process *worker, const struct serve_options *options,
                        opd_error *error);

#endif

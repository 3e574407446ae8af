/* What follows a worker's end: which of its jobs and loads are held responsible, and when it starts
 * again. */
#ifndef SERVER_WORKERS_WORKER_EXIT_H
#define SERVER_WORKERS_WORKER_EXIT_H

#include "daemon/server/workers/worker.h"

/* link_events.ended, with the worker as its context. */
void worker_on_ended(void *context, const struct link_end *end);

void worker_fail_start(struct worker *worker, const char *why);

#endif

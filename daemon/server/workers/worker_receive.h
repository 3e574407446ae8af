/* Matches a worker's messages to what it has in hand, and ends a worker that breaks the protocol.
 */
#ifndef SERVER_WORKERS_WORKER_RECEIVE_H
#define SERVER_WORKERS_WORKER_RECEIVE_H

#include "daemon/server/workers/worker.h"

/* link_events.message, with the worker as its context. */
void worker_on_message(void *context, const struct link_message *message);

#endif

/* Decides which worker starts, pauses or resumes which job. */
#ifndef SERVER_WORKERS_DISPATCH_H
#define SERVER_WORKERS_DISPATCH_H

#include "daemon/server/workers/worker_pool.h"

/* Returns when it has to be called again although nothing has happened, or INT64_MAX. */
int64_t dispatch_jobs(struct worker_pool *pool, int64_t now_ns);

#endif

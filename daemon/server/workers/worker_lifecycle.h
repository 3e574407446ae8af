/* Starts a worker when that is due, and ends it when it is dismissed or misses a deadline. */
#ifndef SERVER_WORKERS_WORKER_LIFECYCLE_H
#define SERVER_WORKERS_WORKER_LIFECYCLE_H

#include "daemon/server/workers/worker.h"

/* Starts it or ends it if the time has come. */
void worker_tend(struct worker *worker, int64_t now_ns);

/* When worker_tend() next has something to do, or INT64_MAX. */
int64_t worker_due_ns(const struct worker *worker, int64_t now_ns);

/* Whether it may be given new jobs, if it has room. */
bool worker_takes_jobs(const struct worker *worker, int64_t now_ns);

/* Ends it, gently if it has nothing in hand. */
void worker_end(struct worker *worker);

#endif

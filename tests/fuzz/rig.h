/* A worker without a socket, with the plugins whose files $OPD_FUZZ_PLUGINS lists. */
#ifndef FUZZ_RIG_H
#define FUZZ_RIG_H

#include "daemon/worker/jobs/worker.h"

struct worker_process *rig_worker(void);

/* Ends and finishes the open map of a `load` message, which must succeed. */
void rig_load(struct pack *message);

/* Runs a client's request as a job for the model with this number, and checks the reply. */
void rig_run(int64_t model, const void *request, size_t size);

#endif

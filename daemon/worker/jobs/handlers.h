/* What the worker does for each message of daemon/link/messages.h. */
#ifndef WORKER_JOBS_HANDLERS_H
#define WORKER_JOBS_HANDLERS_H

#include "daemon/link/messages.h"
#include "daemon/worker/jobs/job.h"

/* Handles hello, load or unload, and adds the keys of its answer to the open map. Any number may
 * run at once, and beside jobs. */
opd_status handlers_answer(struct worker_process *worker, const struct link_message *message,
                           struct pack *answer, opd_error *error);

/* Runs a job on the model that opd loaded under this number, or 0 for run_op. On success every item
 * has its reply. */
opd_status worker_run_job(struct worker_process *worker, int64_t number, struct worker_job *job,
                          opd_error *error);

/* When no message is being answered. */
void handlers_unload_all(struct worker_process *worker);

#endif

/* Runs a job: checks and plans each request, decodes pictures, runs the batches and replies. */
#ifndef WORKER_JOBS_JOB_H
#define WORKER_JOBS_JOB_H

#include "daemon/worker/jobs/job_state.h"

/* Gives every item its reply, success or failure. `worker`, `model` and `version` are set. */
void job_run(struct worker_job *job);

/* Plans the item's request, which is checked and has no data, and runs that plan once on zeros. */
opd_status job_warm_up(struct worker_job *job, struct job_item *item, opd_error *error);

#endif

/* Lays the samples of a job's requests end to end and cuts them into runs. That merges small
 * requests, splits large ones, and feeds a model that is fixed at one sample, all in one way. */
#ifndef WORKER_JOBS_BATCH_H
#define WORKER_JOBS_BATCH_H

#include "daemon/worker/jobs/job_state.h"

/* Runs the unfinished items together, and finishes them. After a failure none is finished. */
opd_status batch_run(struct worker_job *job, struct job_item *items, size_t count,
                     opd_error *error);

/* Whether it has a picture that gives no samples, and so leaves nothing to compute. */
bool batch_is_empty(const struct worker_job *job, const struct job_item *item);

/* Finishes such an item with outputs of no rows, and runs nothing. */
opd_status batch_reply_empty(struct worker_job *job, struct job_item *item, opd_error *error);

/* The plan of the item's first run if it ran alone, and how many runs that would take. */
opd_status batch_plan_alone(struct worker_job *job, const struct job_item *item,
                            const struct plan **plan, int64_t *runs, opd_error *error);

/* The plans that these functions look up stay with the job until this. */
void batch_release_plans(struct worker_job *job);

/* The query at which the kernels of those runs are chosen. */
opd_status batch_typical_query(struct worker_job *job, const struct job_item *item,
                               struct query *query, opd_error *error);

#endif

/* A task's request gets results instead of outputs. They are decoded after each run, from where the
 * outputs lie. */
#ifndef WORKER_JOBS_TASK_RESULTS_H
#define WORKER_JOBS_TASK_RESULTS_H

#include "daemon/worker/jobs/job_state.h"

/* Gives a checked item its `task`, and an empty list of results. */
opd_status task_results_begin(struct worker_job *job, struct job_item *item, opd_error *error);

/* Adds the results of `count` samples from the item's sample `first` on, which starts the list anew
 * if it is 0. They lie from `row` on in a finished run that has `rows`. A failure is the item's
 * refusal.
 */
void task_results_add(struct worker_job *job, struct job_item *item, const struct run *run,
                      int64_t first, int64_t count, int64_t row, int64_t rows);

/* The samples of the tensor that its picture's input is now described by. */
int64_t task_results_rows(const struct job_item *item);

#endif

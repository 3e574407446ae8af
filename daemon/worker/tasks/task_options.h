/* Settles what a task's request asks for, before anything runs. */
#ifndef WORKER_TASKS_TASK_OPTIONS_H
#define WORKER_TASKS_TASK_OPTIONS_H

#include "daemon/worker/tasks/task_sample.h"

/* For a checked request. The options point into it, the interface and the pool. */
opd_status task_options_init(struct task_options *options, const struct interface *interface,
                             const struct request *request, struct pool *pool, opd_error *error);

/* The output that a task reads, or that has a detector's labels. `name` may be empty. */
opd_status task_find_output(const struct interface *interface, enum task_type type,
                            const char *name, size_t *index, opd_error *error);

#endif

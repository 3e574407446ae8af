/* A `job` message as a job that can run: where its payloads lie, and what its answer says. */
#ifndef WORKER_JOB_MESSAGE_H
#define WORKER_JOB_MESSAGE_H

#include "daemon/link/messages.h"
#include "daemon/worker/jobs/job.h"
#include "proto/messages/references.h"

struct shared_range {
    char *data;
    size_t size;
};

/* Both are empty without --shared-memory. */
struct shared_ranges {
    struct shared_range requests;
    struct shared_range replies;
};

/* The memory of an item's inline payloads. Each is NULL if that payload is shared. */
struct inline_payloads {
    char *request;
    char *reply;
    size_t request_due; /* its size, if it is inline */
    size_t request_filled;
};

struct job_message {
    struct worker_job job;
    const struct shared_ranges *shared;
    struct bytes memories[REFERENCE_MEMORIES]; /* the same */
    struct inline_payloads *inlined;           /* by item */
    size_t incomplete;                         /* items whose requests are still arriving */
    bool beside;                               /* it starts although other jobs run */
    opd_error failure;                         /* of the whole job, for its answer */
};

/* Fills a zeroed one, but for the job's callbacks. Call job_message_fini() whatever becomes of it.
 */
void job_message_init(struct job_message *job, const struct link_message *message,
                      const struct shared_ranges *shared);
void job_message_fini(struct job_message *job);

/* These take `data` and `reserved`. After a failure of the second, the item keeps its space. */
opd_status job_message_take_data(struct job_message *job, const struct link_message *data,
                                 opd_error *error);
opd_status job_message_take_space(struct job_message *job, size_t item,
                                  const struct link_message *reserved, opd_error *error);

/* Adds the keys of its answer, once it has run. */
void job_message_pack_results(const struct job_message *job, struct pack *answer);

#endif

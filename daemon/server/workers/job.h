/* The calls that one worker has in hand: their reply memory, their message, and their outcome. */
#ifndef SERVER_WORKERS_JOB_H
#define SERVER_WORKERS_JOB_H

#include "daemon/server/calls/call.h"
#include "daemon/server/config/config.h"

struct job {
    struct lane *lane;
    unsigned worker;
    struct bill bill;
    struct call *calls[CONFIG_MAX_BATCH];
    size_t count; /* 0: there is no job */
};

/* Fills the job with the next batch for a worker. False if there is none. */
bool job_take(struct job *job, struct server *server, unsigned worker, uint64_t idle);

/* How many batches it was given. One request counts as one, however it is split. */
size_t job_batches(const struct job *job);

/* Adds the keys of a `job` message. */
void job_pack(const struct job *job, struct pack *pack);

/* Answers or requeues each call. One that failed with its worker's device gets one more try, alone.
 * False, with nothing done, if the worker's answer is malformed. */
bool job_finish(struct job *job, const msgpack_object *answer);

/* The worker refused the job whole. */
void job_fail(struct job *job, const opd_error *error);

/* The worker died. Each call gets one more try, alone, and `verdict` after that. With NULL, those
 * that have had it get another. */
void job_retry(struct job *job, const opd_error *verdict);

#endif

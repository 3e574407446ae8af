/* The calls that a worker runs together: their reply memory, their message, and their outcome. */
#ifndef SERVER_WORKERS_JOB_H
#define SERVER_WORKERS_JOB_H

#include "daemon/link/link.h"
#include "daemon/server/config/config.h"
#include "daemon/server/scheduler/call.h"

enum job_state {
    JOB_RUNNING,
    JOB_PAUSING, /* it has been asked to, and still runs */
    JOB_PAUSED,
};

struct job {
    struct worker_link *link; /* this and `id` are set once it is sent */
    int64_t id;
    struct queue *queue;
    struct job_charge charge;
    int64_t compute_us; /* as its worker said */

    /* Its worker keeps these. */
    enum job_state state;
    bool passable;    /* it counts as paused, but has yet to reach a checkpoint */
    bool had_company; /* other jobs held memory in its worker */
    int64_t moved_ns; /* its start or its last `progress`, plus its pauses since */
    int64_t limit_ms;
    size_t memory_kills; /* before it, if it is a second try */

    size_t count; /* 0: there is no job */
    struct rpc_call *calls[CONFIG_MAX_BATCH];
};

/* Fills the job with the next batch for a worker. False if there is none. */
bool job_take(struct job *job, struct scheduler *scheduler, unsigned worker, uint64_t idle);

/* How many batches it was given. One request counts as one, however it is split. */
size_t job_batches(const struct job *job);

void job_send(struct job *job, struct worker_link *link, int64_t id, int64_t progress_ns);
void job_send_notice(const struct job *job, const char *type);

/* Tells the worker of the calls that nobody awaits any more, each once. */
void job_cancel_unawaited(struct job *job);

/* The next three fail, with nothing done, if the worker's message is malformed. */

/* Answers `reserve` with a larger space for that reply, or with a refusal for that call alone. */
opd_status job_reserve(struct job *job, const struct link_message *message, opd_error *error);

/* Adds the bytes of `data` to an inline reply. */
opd_status job_take_data(struct job *job, const struct link_message *message, opd_error *error);

/* Answers or requeues each call. One that failed with its worker's device gets one more try, alone,
 * and so does one that found no memory beside other jobs. `same_plugins` is the set of workers that
 * would refuse the same operators. */
opd_status job_finish(struct job *job, uint64_t same_plugins, const msgpack_object *answer,
                      opd_error *error);

/* The worker refused the job whole. */
void job_fail(struct job *job, const opd_error *error);

/* The worker died. Each call gets one more try, alone, and `error` after that. With NULL, those
 * that have had it get another. */
void job_retry(struct job *job, const opd_error *error);

/* The worker died while the job was paused, which does not count as a try. */
void job_requeue(struct job *job);

#endif

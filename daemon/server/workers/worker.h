/* One worker through its lives: its start, what it has in hand, its deadlines and its death.
 *
 * It has at most one job, one load and one unload in hand. */
#ifndef SERVER_WORKERS_WORKER_H
#define SERVER_WORKERS_WORKER_H

#include "daemon/server/workers/greeting.h"
#include "daemon/server/workers/job.h"
#include "daemon/server/workers/link.h"

struct model;

enum worker_kind {
    WORKER_CPU,
    WORKER_GPU,
    WORKER_REMOTE,
};

enum worker_phase {
    WORKER_DOWN,
    WORKER_STARTING,
    WORKER_UP,
    WORKER_ENDING,
};

/* Why opd ends a worker, which says who is to blame. */
enum worker_doom {
    DOOM_NONE,
    DOOM_START_HUNG,
    DOOM_LOAD_HUNG,
    DOOM_JOB_HUNG,
    DOOM_SPENT, /* it has no job, and nothing that it has in hand is at fault */
};

/* A load or an unload. */
struct errand {
    struct model *model; /* NULL: there is none */
    int64_t id;
    int64_t since_ns;
};

struct worker {
    struct supervisor *supervisor;
    enum worker_kind kind;
    const char *address; /* DEVICE:INDEX for a GPU, and the URL of a remote one */
    unsigned id;         /* as users see it; a successor has the same */
    unsigned slot;       /* its bit in a set of workers */
    size_t thread_quota; /* of a local one */
    bool dismissed;      /* it takes nothing new, and is freed once it has ended */

    struct greeting greeting; /* its last */

    int64_t restarts;
    int64_t jobs;
    int64_t compute_us; /* of all its jobs */
    int64_t busy_ns;    /* with jobs, lately; the supervisor lets it fade */

    enum worker_phase phase;
    enum worker_doom doom;
    struct link *link;      /* NULL while it is down */
    int64_t generation;     /* of the plugins, when it started */
    int64_t since_ns;       /* its start; or, while it is down, when the next is due */
    bool has_greeted;       /* in any life */
    bool greeted;           /* in this one */
    unsigned early_deaths;  /* in a row */
    unsigned failed_starts; /* in a row */
    opd_error trouble;      /* why the last of those failed */

    int64_t last_id; /* of messages */
    struct errand load;
    struct errand unload;
    int64_t quiet_until_ns; /* it takes no job, so that a crash would have one suspect */
    int64_t job_id;
    int64_t job_since_ns;
    int64_t job_moved_ns; /* its start, or its last `progress` */
    int64_t job_limit_ms;
    struct job job;
};

/* It is down, and due to start. NULL if out of memory. */
struct worker *worker_new(struct supervisor *supervisor, enum worker_kind kind, const char *address,
                          unsigned id, unsigned slot);
void worker_free(struct worker *worker);

/* Starts it or ends it if the time has come. */
void worker_tend(struct worker *worker, int64_t now_ns);

/* When worker_tend() next has something to do, or INT64_MAX. */
int64_t worker_due_ns(const struct worker *worker, int64_t now_ns);

bool worker_can_run(const struct worker *worker, int64_t now_ns);

/* Gives it the next batch, if there is one. `idle` is the set of workers that can run. */
void worker_run(struct worker *worker, uint64_t idle);

void worker_load(struct worker *worker, struct model *model);
void worker_unload(struct worker *worker, struct model *model);

/* Ends its life, gently if it has nothing in hand. */
void worker_end(struct worker *worker);

/* Whether it is up, or likely to be soon, so that requests may wait for it. */
bool worker_is_expected(const struct worker *worker);

/* Whether it is on this machine, and has neither come up nor failed to yet. */
bool worker_is_new(const struct worker *worker);

/* NULL and "" match every device. So does a remote worker that has not said which it has. */
bool worker_has_device(const struct worker *worker, const char *device);
bool worker_has_accelerator(const struct worker *worker);

const char *worker_state_name(const struct worker *worker);

/* Adds the keys of its entry in `stats` to the open map. */
void worker_pack(const struct worker *worker, struct pack *pack);

static inline uint64_t worker_bit(const struct worker *worker)
{
    return (uint64_t)1 << worker->slot;
}

#endif

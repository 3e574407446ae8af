/* The workers as a whole: who is there, and who gets the next job.
 *
 *     supervisor   hands out jobs, and runs the three below when something has changed
 *     worker       one worker's lives and deadlines
 *     placement    which worker loads which model
 *     rollout      replaces workers on a reload */
#ifndef SERVER_WORKERS_SUPERVISOR_H
#define SERVER_WORKERS_SUPERVISOR_H

#include "daemon/base/quarantine.h"
#include "daemon/server/workers/rollout.h"
#include "daemon/server/workers/strikes.h"
#include "daemon/server/workers/worker.h"

struct supervisor {
    struct server *server;
    struct worker *workers[CONFIG_MAX_WORKERS]; /* those that serve, by id */
    size_t count;
    struct worker *slots[CONFIG_MAX_WORKERS]; /* those and a rollout's, by slot, with gaps */
    size_t slot_count;
    uint64_t up; /* the set of those that serve and are up */
    bool has_served;
    bool stopping;

    struct rollout rollout;
    struct quarantine quarantine;
    struct culprits culprits;
    struct pack catalogue;       /* the reply to list_ops; empty after a change */
    struct queue awaiting_hello; /* calls of list_ops; no worker takes from here */

    bool changed;      /* a worker came, went, or gained or lost a model */
    bool unsettled;    /* placement waits for the end of a job */
    int64_t review_ns; /* or for this time */
    int64_t faded_ns;  /* when the workers' loads last faded */
    int64_t alarm_ns;
    uv_timer_t alarm;
};

/* Call supervisor_stop() and, after the loop has ended, supervisor_fini() whatever the result. A
 * zeroed supervisor takes both too. */
opd_status supervisor_start(struct supervisor *supervisor, struct server *server, opd_error *error);
void supervisor_fini(struct supervisor *supervisor);

/* Asks the workers to exit, and starts no more. */
void supervisor_stop(struct supervisor *supervisor);
void supervisor_kill(struct supervisor *supervisor);

/* Gives every worker what it can take. */
void supervisor_dispatch(struct supervisor *supervisor);

/* Fails unless a worker is up or expected that has the device and may have the lane's model. Either
 * may be NULL for any. */
opd_status supervisor_check(const struct supervisor *supervisor, const struct lane *lane,
                            const char *device, opd_error *error);

/* The set of workers that report the same plugins as the one in this slot. */
uint64_t supervisor_twins(const struct supervisor *supervisor, unsigned slot);

bool supervisor_has_worker(const struct supervisor *supervisor);

/* Whether the local workers have had their first chance to say what plugins they have. */
bool supervisor_knows_ops(const struct supervisor *supervisor);

/* The rest is for the files named above. */
void supervisor_note_change(struct supervisor *supervisor);

/* In a free slot. NULL if there is none, or no memory. */
struct worker *supervisor_add(struct supervisor *supervisor, enum worker_kind kind,
                              const char *address, unsigned id);
void supervisor_remove(struct supervisor *supervisor, struct worker *worker);

#endif

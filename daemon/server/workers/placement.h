/* Puts the models on the workers, and fails those that cannot load or that end workers.
 *
 * A model belongs on every worker that has its device, but on local ones only while residency.c
 * admits it. It is first loaded by one worker, local
 * if it can be, which makes its snapshot and bears the risk, and then by the others. It fails when
 * no worker that is up or expected could still have it, and loads again if such a worker comes. */
#ifndef SERVER_WORKERS_PLACEMENT_H
#define SERVER_WORKERS_PLACEMENT_H

#include "daemon/server/models/residency.h"
#include "daemon/server/workers/worker_pool.h"

struct placer {
    struct worker_pool *pool;
    struct models *models;
    /* A worker's load has ended, in any way. This may fail the model. */
    void (*load_ended)(void *context, struct served_model *model);
    void *context;

    struct residency residency;
    bool awaits_job;   /* the next review is due when a job ends, */
    int64_t review_ns; /* or at this time */
};

static inline struct placer *placer_of(const struct worker *worker)
{
    return worker->owner;
}

/* Fails, revives and frees models, and tells each queue who may take from it. */
void placement_review(struct placer *placer, int64_t now_ns);

/* Starts loads and unloads, and makes warm models ready. */
void placement_advance(struct placer *placer, int64_t now_ns);

/* The model that the worker should load next, or NULL. */
struct served_model *placement_next(const struct worker *worker);

/* A successor may try every model. When it takes a worker's place, failed models stay so. */
void placement_admit(const struct worker *successor);
void placement_inherit(const struct worker *successor, const struct worker *worker);

/* Lets the remote workers try again to load the models that others serve. */
void placement_retry_remote(struct placer *placer);

#endif

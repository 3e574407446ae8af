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

/* For workers whose owner is a placer. */
extern const struct worker_events placement_events;

/* Fails, revives and frees models, and tells each queue who may take from it. */
void placement_review(struct placer *placer, int64_t now_ns);

/* Starts loads and unloads, and makes warm models ready. */
void placement_advance(struct placer *placer, int64_t now_ns);

/* Fails unless a worker is up or expected that has the device and may have the model. Either may be
 * NULL for any. */
opd_status placement_check(const struct worker_pool *pool, const struct served_model *model,
                           const char *device, opd_error *error);

/* The model that the worker should load next, or NULL. */
struct served_model *placement_next(const struct worker *worker);

/* Whether a worker has the model, or may yet load it. */
bool placement_may_hold(const struct worker *worker, const struct served_model *model);

/* A worker no longer counts as having any model. If it is down, its loads end. */
void placement_forget(struct worker *worker);

/* A successor may try every model. When it takes a worker's place, failed models stay so. */
void placement_admit(const struct worker *successor);
void placement_inherit(const struct worker *successor, const struct worker *worker);

/* Lets the remote workers try again to load the models that others serve. */
void placement_retry_remote(struct placer *placer);

#endif

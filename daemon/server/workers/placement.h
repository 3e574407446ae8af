/* Puts the models on the workers, and judges those that fail or bring workers down.
 *
 * A model belongs on every worker that has its device. It is first loaded by one worker, local
 * if it can be, which makes its snapshot and bears the risk, and then by the others. It fails when
 * no worker that is up or expected could still have it, and loads again if such a worker comes. */
#ifndef SERVER_WORKERS_PLACEMENT_H
#define SERVER_WORKERS_PLACEMENT_H

#include "daemon/server/models/models.h"
#include "daemon/server/workers/supervisor.h"

/* A model's part in the end of the worker that was loading it. */
enum blame {
    BLAME_CERTAIN,
    BLAME_SHARED, /* the worker crashed with other work in hand too */
    BLAME_KILLED, /* from outside, which is also what a lack of memory looks like */
};

/* Fails, revives and frees models, and tells each queue who may take from it. */
void placement_review(struct supervisor *supervisor, int64_t now_ns);

/* Starts loads and unloads, and makes warm models ready. */
void placement_advance(struct supervisor *supervisor, int64_t now_ns);

/* The model that the worker should load next, or NULL. */
struct model *placement_next(const struct worker *worker);

/* Whether a worker has the model, or may yet load it. */
bool placement_may_hold(const struct worker *worker, const struct model *model);

/* The number of listed models that a worker has. */
size_t placement_count(const struct worker *worker);

/* What a worker reports. `error` has the status OPD_OK after a success. */
void placement_loaded(struct worker *worker, struct model *model, const msgpack_object *answer,
                      opd_error *error);
void placement_unloaded(struct worker *worker, struct model *model);

/* A worker's life is over. `loading` is the model that it was loading, or NULL. */
void placement_forget(struct worker *worker, struct model *loading);
void placement_blame(struct worker *worker, struct model *model, enum blame blame, const char *how);

/* The job that the worker still has in hand is what ends it. */
void placement_strike(struct worker *worker, const char *how);

/* A successor starts with a clean record. When it takes a worker's place, failed models stay so. */
void placement_admit(const struct worker *successor);
void placement_inherit(const struct worker *successor, const struct worker *worker);

/* Lets the remote workers try again to load the models that others serve. */
void placement_pardon(struct supervisor *supervisor);

#endif

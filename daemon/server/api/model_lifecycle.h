/* Decides which models there should be: from the folder, `load` and `unload`, and reloads. */
#ifndef SERVER_API_MODEL_LIFECYCLE_H
#define SERVER_API_MODEL_LIFECYCLE_H

#include "daemon/server/models/reconcile.h"
#include "daemon/server/scheduler/call.h"

struct lifecycle {
    struct folder_watch watch; /* first, so that its reports find the rest */
    struct models *models;
    const struct state_folder *state;
    struct reconciler reconciler;

    /* Calls of load and unload. They act on a listing that is younger than they are. */
    struct batcher batcher; /* of these two, from which no worker takes */
    struct queue awaiting_scan;
    struct queue underway;

    /* When a reload asked for these, or 0. */
    int64_t rescan_ns;
    int64_t retry_ns;
};

/* Reads the models folder, if there is one. A zeroed lifecycle may be finished too. */
opd_status lifecycle_start(struct lifecycle *lifecycle, struct models *models,
                           const struct state_folder *state, opd_error *error);
void lifecycle_fini(struct lifecycle *lifecycle);

/* Takes over a call of load or unload. */
void lifecycle_serve(struct lifecycle *lifecycle, struct rpc_call *call);

/* Acts on what has become of the models, and answers the calls that are done. */
void lifecycle_tend(struct lifecycle *lifecycle);

/* A worker's load has ended. Learns which files it read, and if it made a snapshot of files that
 * were not finished, fails the model for good. */
void lifecycle_check_files(struct lifecycle *lifecycle, struct served_model *model);

/* Reads the folder now, and takes its files as finished. With `retry`, it also reads the files of
 * every failed model again. */
void lifecycle_rescan(struct lifecycle *lifecycle, bool retry);

#endif

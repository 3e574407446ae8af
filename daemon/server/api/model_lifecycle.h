/* Decides which models there should be: from the folder, `load` and `unload`, and reloads. */
#ifndef SERVER_MODELS_LIFECYCLE_H
#define SERVER_MODELS_LIFECYCLE_H

#include "daemon/server/calls/call.h"
#include "daemon/server/models/watch.h"

struct lifecycle {
    struct folder_watch watch; /* first, so that its reports find the rest */
    struct server *server;

    /* Calls of load and unload. They act on a listing that is younger than they are. */
    struct batcher batcher; /* of these two, from which no worker takes */
    struct queue awaiting_scan;
    struct queue underway;

    /* When a reload asked for these, or 0. */
    int64_t rescan_ns;
    int64_t retry_ns;
};

/* Reads the models folder, if there is one. A zeroed lifecycle may be finished too. */
opd_status lifecycle_start(struct lifecycle *lifecycle, struct server *server, opd_error *error);
void lifecycle_fini(struct lifecycle *lifecycle);

/* Takes over a call of load or unload. */
void lifecycle_serve(struct lifecycle *lifecycle, struct call *call);

/* Acts on what has become of the models, and answers the calls that are done. */
void lifecycle_tend(struct lifecycle *lifecycle);

/* Reads the files of every failed model again. */
void lifecycle_retry(struct lifecycle *lifecycle);

/* For SIGHUP: reads the folder, replaces the local workers, and then retries failed models. */
void server_reload(struct server *server);
bool server_is_reloading(const struct server *server);

/* Whether a worker is up, every model is ready or failed, and no reload is under way. */
bool server_settled(const struct server *server);

#endif

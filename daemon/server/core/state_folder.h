/* The state folder, which daemons may share. Each has a private folder in it, locked while it
 * lives, for its snapshots and its workers' sockets. */
#ifndef SERVER_MODELS_STATE_H
#define SERVER_MODELS_STATE_H

#include <limits.h>
#include <opd/types.h>
#include <uv.h>

#include "daemon/base/folder.h"

struct state {
    char folder[PATH_MAX]; /* absolute */
    char own[PATH_MAX];    /* empty until it exists */
    int own_descriptor;
    uid_t owner; /* of `folder`, at start */
};

/* `folder` is NULL for the default. Removes what dead daemons left there. */
opd_status state_init(struct state *state, const char *folder, opd_error *error);

/* Makes the private folder again, empty, if somebody has deleted it. If that fails, so does what
 * needs the folder, with the cause. */
void state_restore(struct state *state);

/* Removes the private folder. A zeroed state may be finished too. */
void state_fini(struct state *state);

/* The folder in which a worker keeps a model's snapshot. */
void state_snapshot_path(const struct state *state, int64_t model_id, char path[static PATH_MAX]);

/* Whether that folder exists, and then whether the model came in more files than one. */
bool state_has_snapshot(const struct state *state, int64_t model_id, bool *has_external_data);

/* Frees its name at once, and its files on another thread, since large ones take long. */
void state_discard_snapshot(const struct state *state, uv_loop_t *loop, int64_t model_id);

/* Removes the unfinished snapshots of a model that no living worker is loading. */
void state_remove_drafts(const struct state *state, int64_t model_id);

/* Waits a moment for other daemons' start-up to leave a folder. Returns a descriptor to close, or
 * -1 if there is no lock to be had. */
int folder_lock(const char *path);

#endif

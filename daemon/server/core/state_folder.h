/* The state folder, which daemons may share. Each has a private folder in it, locked while it
 * lives, for its snapshots and its workers' sockets. */
#ifndef SERVER_CORE_STATE_FOLDER_H
#define SERVER_CORE_STATE_FOLDER_H

#include <limits.h>
#include <opd/types.h>
#include <uv.h>

#include "proto/util/folder.h"

struct state_folder {
    char folder[PATH_MAX]; /* absolute */
    char own[PATH_MAX];    /* empty until it exists */
    int own_descriptor;
    uid_t owner; /* of `folder`, at start */
};

/* `folder` is NULL for the default. Removes what dead daemons left there. */
opd_status state_init(struct state_folder *state, const char *folder, opd_error *error);

/* Makes the private folder again, empty, if somebody has deleted it. If that fails, so does what
 * needs the folder, with the cause. */
void state_restore(struct state_folder *state);

/* Removes the private folder. A zeroed state may be finished too. */
void state_fini(struct state_folder *state);

/* The folder in which a worker keeps a model's snapshot. */
void state_snapshot_path(const struct state_folder *state, int64_t model_id,
                         char path[static PATH_MAX]);
bool state_has_snapshot(const struct state_folder *state, int64_t model_id);

/* Frees its name at once, and its files on another thread, since large ones take long. */
void state_discard_snapshot(const struct state_folder *state, uv_loop_t *loop, int64_t model_id);

/* Removes the unfinished snapshots of a model that no living worker is loading. */
void state_remove_drafts(const struct state_folder *state, int64_t model_id);

/* Waits a moment for other daemons' start-up to leave a folder. Returns a descriptor to close, or
 * -1 if there is no lock to be had. */
int folder_lock(const char *path);

#endif

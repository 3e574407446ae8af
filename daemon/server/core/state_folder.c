#include "daemon/server/core/state_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "proto/util/address.h"

#define OWN_PREFIX "opd-run-"
#define RANDOM_PART "XXXXXX"
#define OWN_TEMPLATE OWN_PREFIX RANDOM_PART
#define SNAPSHOT_NAME "model-%" PRId64

enum {
    ROOM_FOR_NAMES = 256
};

static int try_lock(const char *path, int flags, int attempts)
{
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | flags);

    while (descriptor >= 0 && flock(descriptor, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK || --attempts == 0) {
            (void)close(descriptor);
            return -1;
        }
        (void)usleep(10000);
    }
    return descriptor;
}

int folder_lock(const char *path)
{
    return try_lock(path, 0, 100);
}

/* Removes the folders that mkdtemp() made there with this prefix, unless they are locked. */
static void remove_stale(const char *folder, const char *prefix)
{
    DIR *entries = opendir(folder);

    if (!entries) {
        return;
    }
    for (struct dirent *entry = readdir(entries); entry; entry = readdir(entries)) {
        char path[PATH_MAX];

        if (strncmp(entry->d_name, prefix, strlen(prefix)) != 0 ||
            strlen(entry->d_name) != strlen(prefix) + strlen(RANDOM_PART) ||
            snprintf(path, sizeof path, "%s/%s", folder, entry->d_name) >= PATH_MAX) {
            continue;
        }
        int lock = try_lock(path, O_NOFOLLOW, 1);
        if (lock >= 0) {
            log_debug("removing %s, which a dead process left", path);
            tree_remove(path);
            (void)close(lock);
        }
    }
    (void)closedir(entries);
}

static opd_status open_in(struct state_folder *state, const char *folder, opd_error *error)
{
    char own[PATH_MAX];
    struct stat status;

    folder_make(folder);
    if (!realpath(folder, state->folder) || stat(state->folder, &status) != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot create the state folder %s: %s", folder,
                        strerror(errno));
    }
    if (snprintf(own, sizeof own, "%s/" OWN_TEMPLATE, state->folder) > PATH_MAX - ROOM_FOR_NAMES) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the state folder's path is too long");
    }
    state->owner = status.st_uid;
    /* Without this lock, another daemon's new folder could be taken for a stale one. */
    int lock = folder_lock(state->folder);
    if (lock >= 0) {
        remove_stale(state->folder, OWN_PREFIX);
    }
    state->own_descriptor = mkdtemp(own) ? open(own, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (state->own_descriptor < 0) {
        opd_error_set(error, OPD_UNAVAILABLE, "cannot write to the state folder %s: %s", folder,
                      strerror(errno));
    } else {
        (void)flock(state->own_descriptor, LOCK_EX);
        memcpy(state->own, own, sizeof own);
    }
    if (lock >= 0) {
        (void)close(lock);
    }
    return state->own_descriptor < 0 ? OPD_UNAVAILABLE : OPD_OK;
}

/* After sudo, the environment may name another user's folders. */
static const char *own_folder(const char *variable)
{
    const char *path = getenv(variable);
    struct stat status;

    if (!path || path[0] != '/') {
        return NULL;
    }
    return stat(path, &status) != 0 || status.st_uid == geteuid() ? path : NULL;
}

opd_status state_init(struct state_folder *state, const char *folder, opd_error *error)
{
    const char *state_home = own_folder("XDG_STATE_HOME");
    const char *home = state_home ? state_home : own_folder("HOME");
    char path[PATH_MAX];

    state->own[0] = '\0';
    if (folder) {
        return open_in(state, folder, error);
    }
    if (home) {
        (void)snprintf(path, sizeof path, "%s%s/opd", home, state_home ? "" : "/.local/state");
        if (open_in(state, path, NULL) == OPD_OK) {
            return OPD_OK;
        }
    }
    opd_status status = address_folder(path, sizeof path, true, error);
    return status == OPD_OK ? open_in(state, path, error) : status;
}

void state_restore(struct state_folder *state)
{
    struct stat status;

    if (lstat(state->own, &status) == 0 || errno != ENOENT) {
        return;
    }
    folder_make(state->folder);
    /* In a place such as /tmp, another user may have taken the name meanwhile. */
    if (lstat(state->folder, &status) != 0 ||
        (status.st_uid != geteuid() && status.st_uid != state->owner)) {
        return;
    }
    int lock = folder_lock(state->folder);
    int own = mkdir(state->own, 0700) == 0 ? try_lock(state->own, O_NOFOLLOW, 1) : -1;
    if (own >= 0) {
        /* The number stays, since the address of a worker's socket may hold it. */
        (void)dup3(own, state->own_descriptor, O_CLOEXEC);
        (void)close(own);
        log_warning("%s was deleted, so models are read from the models folder again", state->own);
    }
    if (lock >= 0) {
        (void)close(lock);
    }
}

void state_fini(struct state_folder *state)
{
    if (state->own[0]) {
        tree_remove(state->own);
        (void)close(state->own_descriptor);
        state->own[0] = '\0';
    }
}

void state_snapshot_path(const struct state_folder *state, int64_t model_id,
                         char path[static PATH_MAX])
{
    (void)snprintf(path, PATH_MAX, "%.*s/" SNAPSHOT_NAME, PATH_MAX - ROOM_FOR_NAMES, state->own,
                   model_id);
}

bool state_has_snapshot(const struct state_folder *state, int64_t model_id)
{
    char name[64];

    (void)snprintf(name, sizeof name, SNAPSHOT_NAME "/external", model_id);
    return faccessat(state->own_descriptor, name, F_OK, 0) == 0;
}

struct removal {
    uv_work_t work;
    char folder[PATH_MAX];
};

static void remove_folder(uv_work_t *work)
{
    tree_remove(((struct removal *)work)->folder);
}

static void free_removal(uv_work_t *work, int status)
{
    (void)status;
    free(work);
}

void state_discard_snapshot(const struct state_folder *state, uv_loop_t *loop, int64_t model_id)
{
    struct removal *removal = malloc(sizeof *removal);
    char snapshot[PATH_MAX];

    state_snapshot_path(state, model_id, snapshot);
    if (removal) {
        (void)snprintf(removal->folder, PATH_MAX, "%.*s/old-%" PRId64, PATH_MAX - ROOM_FOR_NAMES,
                       state->own, model_id);
    }
    if (removal && rename(snapshot, removal->folder) == 0) {
        (void)uv_queue_work(loop, &removal->work, remove_folder, free_removal);
    } else {
        tree_remove(snapshot);
        free(removal);
    }
}

void state_remove_drafts(const struct state_folder *state, int64_t model_id)
{
    char prefix[32];

    (void)snprintf(prefix, sizeof prefix, SNAPSHOT_NAME ".", model_id);
    remove_stale(state->own, prefix);
}

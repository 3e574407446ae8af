#include "daemon/relay/model_store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "proto/util/folder.h"

enum {
    ROOM_FOR_NAMES = 256
};

struct store_usage {
    uint64_t bytes;
    uint64_t idle_bytes;
    char oldest[PATH_MAX]; /* of the idle ones */
    struct timespec oldest_use;
};

static opd_status store_failure(const char *verb, const char *path, opd_error *error)
{
    return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot %s %s: %s", verb, path, strerror(errno));
}

void model_store_path(const struct model_store *store, const char *digest,
                      char path[static PATH_MAX])
{
    (void)snprintf(path, PATH_MAX, "%.*s/%s", PATH_MAX - ROOM_FOR_NAMES, store->folder, digest);
}

/* Removing a file that the worker holds open would free nothing. The kernel refuses a lease on
 * exactly those. */
static bool is_in_use(const struct manifest *manifest)
{
    for (size_t i = 0; i < manifest->count; i++) {
        int file = manifest->files[i].descriptor;

        (void)fcntl(file, F_SETSIG, SIGURG); /* which is ignored, should the lease be broken */
        if (fcntl(file, F_SETLEASE, F_WRLCK) != 0 && errno == EAGAIN) {
            return true;
        }
    }
    return false;
}

static bool is_before(struct timespec a, struct timespec b)
{
    return a.tv_sec != b.tv_sec ? a.tv_sec < b.tv_sec : a.tv_nsec < b.tv_nsec;
}

static void measure_model(struct store_usage *usage, const char *path)
{
    struct manifest manifest;
    struct stat facts;
    opd_error error;

    if (manifest_open(&manifest, path, &error) == OPD_OK && stat(path, &facts) == 0) {
        bool idle = !is_in_use(&manifest);

        usage->bytes += manifest.size;
        usage->idle_bytes += idle ? manifest.size : 0;
        if (idle && (!usage->oldest[0] || is_before(facts.st_mtim, usage->oldest_use))) {
            memcpy(usage->oldest, path, strlen(path) + 1);
            usage->oldest_use = facts.st_mtim;
        }
    }
    manifest_fini(&manifest);
}

static opd_status measure_store(const struct model_store *store, struct store_usage *usage,
                                opd_error *error)
{
    DIR *entries = opendir(store->folder);
    char path[PATH_MAX];

    *usage = (struct store_usage){0};
    if (!entries) {
        return store_failure("read", store->folder, error);
    }
    for (struct dirent *entry = readdir(entries); entry; entry = readdir(entries)) {
        if (manifest_is_digest(entry->d_name)) {
            model_store_path(store, entry->d_name, path);
            measure_model(usage, path);
        }
    }
    (void)closedir(entries);
    return OPD_OK;
}

/* Drops nothing unless that makes enough room. */
static opd_status make_room(const struct model_store *store, uint64_t bytes, opd_error *error)
{
    struct store_usage usage;

    while (measure_store(store, &usage, error) == OPD_OK) {
        uint64_t busy_bytes = usage.bytes - usage.idle_bytes;

        if (usage.bytes + bytes <= store->max_bytes) {
            return OPD_OK;
        }
        if (busy_bytes + bytes > store->max_bytes) {
            return OPD_FAIL(error, OPD_TOO_LARGE,
                            "the model has %" PRIu64 " bytes, and loaded ones take %" PRIu64
                            "; the remote worker's limit is %" PRIu64 " (--max-store-bytes)",
                            bytes, busy_bytes, store->max_bytes);
        }
        log_info("dropping the model %.12s to make room", strrchr(usage.oldest, '/') + 1);
        tree_remove(usage.oldest);
        if (access(usage.oldest, F_OK) == 0) {
            return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot remove %s", usage.oldest);
        }
    }
    return error->status;
}

opd_status model_store_init(struct model_store *store, const char *state_folder, uint64_t max_bytes,
                            opd_error *error)
{
    *store = (struct model_store){.max_bytes = max_bytes};
    folder_make(state_folder);
    if (!realpath(state_folder, store->state_folder)) {
        return store_failure("create the state folder", state_folder, error);
    }
    if (snprintf(store->folder, PATH_MAX, "%s/store", store->state_folder) >
        PATH_MAX - ROOM_FOR_NAMES) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the state folder's path is too long");
    }
    if ((mkdir(store->folder, 0700) != 0 && errno != EEXIST) || access(store->folder, W_OK) != 0) {
        return store_failure("write to the state folder", state_folder, error);
    }
    store->descriptor = open(store->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (store->descriptor < 0) {
        return store_failure("open", store->folder, error);
    }
    if (flock(store->descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        (void)close(store->descriptor);
        return OPD_FAIL(error, OPD_UNAVAILABLE,
                        "another opd-worker uses %s; give each its own --state-dir", state_folder);
    }
    model_store_path(store, "draft", store->draft);
    tree_remove(store->draft);
    /* The limit may be lower than last time. */
    if (make_room(store, 0, error)) {
        log_warning("%s", error->message);
    }
    return OPD_OK;
}

static opd_status verify(const char *folder, const char *digest, const atomic_bool *cancel,
                         opd_error *error)
{
    struct manifest manifest;
    opd_status status = manifest_open(&manifest, folder, error);

    status = status ? status : manifest_hash(&manifest, cancel, error);
    if (!status && strcmp(manifest.digest, digest) != 0) {
        status = OPD_FAIL(error, OPD_UNAVAILABLE, "the model's files do not match their SHA-256");
    }
    manifest_fini(&manifest);
    return status;
}

bool model_store_has(const struct model_store *store, const char *digest, const atomic_bool *cancel)
{
    char path[PATH_MAX];
    opd_error error;

    model_store_path(store, digest, path);
    if (access(path, F_OK) != 0) {
        return false;
    }
    if (verify(path, digest, cancel, &error) == OPD_OK) {
        (void)utimensat(AT_FDCWD, path, NULL, 0);
        return true;
    }
    if (!*cancel) {
        log_warning("dropping %s, which is damaged: %s", path, error.message);
        tree_remove(path);
    }
    return false;
}

opd_status model_store_begin(const struct model_store *store, struct manifest *manifest,
                             opd_error *error)
{
    if (make_room(store, manifest->size, error)) {
        return error->status;
    }
    if (mkdir(store->draft, 0700) != 0) {
        return store_failure("create", store->draft, error);
    }
    return manifest_create(manifest, store->draft, error);
}

/* Nothing is flushed to disk: what a power cut damages, model_store_has() finds. */
opd_status model_store_commit(const struct model_store *store, const struct manifest *manifest,
                              const atomic_bool *cancel, opd_error *error)
{
    char path[PATH_MAX];

    model_store_path(store, manifest->digest, path);
    if (verify(store->draft, manifest->digest, cancel, error)) {
        return error->status;
    }
    return rename(store->draft, path) == 0 ? OPD_OK : store_failure("create", path, error);
}

#include "daemon/relay/depot.h"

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

#include "daemon/base/folder.h"
#include "daemon/base/log.h"

enum {
    ROOM_FOR_NAMES = 256
};

struct survey {
    uint64_t bytes;
    uint64_t idle_bytes;
    char oldest[PATH_MAX]; /* of the idle ones */
    struct timespec oldest_use;
};

static opd_status store_failure(const char *verb, const char *path, opd_error *error)
{
    return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot %s %s: %s", verb, path, strerror(errno));
}

void depot_path(const struct depot *depot, const char *digest, char path[static PATH_MAX])
{
    (void)snprintf(path, PATH_MAX, "%.*s/%s", PATH_MAX - ROOM_FOR_NAMES, depot->folder, digest);
}

/* Removing a file that the child holds open would free nothing. The kernel refuses a lease on
 * exactly those. */
static bool is_in_use(const struct parcel *parcel)
{
    for (size_t i = 0; i < parcel->count; i++) {
        int file = parcel->files[i].descriptor;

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

static void survey_model(struct survey *survey, const char *path)
{
    struct parcel parcel;
    struct stat facts;
    opd_error error;

    if (parcel_open(&parcel, path, &error) == OPD_OK && stat(path, &facts) == 0) {
        bool idle = !is_in_use(&parcel);

        survey->bytes += parcel.size;
        survey->idle_bytes += idle ? parcel.size : 0;
        if (idle && (!survey->oldest[0] || is_before(facts.st_mtim, survey->oldest_use))) {
            memcpy(survey->oldest, path, strlen(path) + 1);
            survey->oldest_use = facts.st_mtim;
        }
    }
    parcel_fini(&parcel);
}

static opd_status take_survey(const struct depot *depot, struct survey *survey, opd_error *error)
{
    DIR *entries = opendir(depot->folder);
    char path[PATH_MAX];

    *survey = (struct survey){0};
    if (!entries) {
        return store_failure("read", depot->folder, error);
    }
    for (struct dirent *entry = readdir(entries); entry; entry = readdir(entries)) {
        if (parcel_is_digest(entry->d_name)) {
            depot_path(depot, entry->d_name, path);
            survey_model(survey, path);
        }
    }
    (void)closedir(entries);
    return OPD_OK;
}

/* Drops nothing unless that makes enough room. */
static opd_status make_room(const struct depot *depot, uint64_t bytes, opd_error *error)
{
    struct survey survey;

    while (take_survey(depot, &survey, error) == OPD_OK) {
        uint64_t busy_bytes = survey.bytes - survey.idle_bytes;

        if (survey.bytes + bytes <= depot->max_bytes) {
            return OPD_OK;
        }
        if (busy_bytes + bytes > depot->max_bytes) {
            return OPD_FAIL(error, OPD_TOO_LARGE,
                            "the model has %" PRIu64 " bytes, and loaded ones take %" PRIu64
                            "; the remote worker's limit is %" PRIu64 " (--max-store-bytes)",
                            bytes, busy_bytes, depot->max_bytes);
        }
        log_info("dropping the model %.12s to make room", strrchr(survey.oldest, '/') + 1);
        tree_remove(survey.oldest);
        if (access(survey.oldest, F_OK) == 0) {
            return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot remove %s", survey.oldest);
        }
    }
    return error->status;
}

opd_status depot_init(struct depot *depot, const char *state_folder, uint64_t max_bytes,
                      opd_error *error)
{
    *depot = (struct depot){.max_bytes = max_bytes};
    folder_make(state_folder);
    if (!realpath(state_folder, depot->state_folder)) {
        return store_failure("create the state folder", state_folder, error);
    }
    if (snprintf(depot->folder, PATH_MAX, "%s/store", depot->state_folder) >
        PATH_MAX - ROOM_FOR_NAMES) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the state folder's path is too long");
    }
    if ((mkdir(depot->folder, 0700) != 0 && errno != EEXIST) || access(depot->folder, W_OK) != 0) {
        return store_failure("write to the state folder", state_folder, error);
    }
    depot->descriptor = open(depot->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (depot->descriptor < 0) {
        return store_failure("open", depot->folder, error);
    }
    if (flock(depot->descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        depot_fini(depot);
        return OPD_FAIL(error, OPD_UNAVAILABLE,
                        "another opd-worker uses %s; give each its own --state-dir", state_folder);
    }
    depot_path(depot, "draft", depot->draft);
    depot_discard(depot);
    /* The limit may be lower than last time. */
    if (make_room(depot, 0, error)) {
        log_warning("%s", error->message);
    }
    return OPD_OK;
}

void depot_fini(struct depot *depot)
{
    (void)close(depot->descriptor);
}

static opd_status verify(const char *folder, const char *digest, const atomic_bool *cancel,
                         opd_error *error)
{
    struct parcel parcel;
    opd_status status = parcel_open(&parcel, folder, error);

    status = status ? status : parcel_hash(&parcel, cancel, error);
    if (!status && strcmp(parcel.digest, digest) != 0) {
        status = OPD_FAIL(error, OPD_UNAVAILABLE, "the model's files do not match their SHA-256");
    }
    parcel_fini(&parcel);
    return status;
}

bool depot_has(const struct depot *depot, const char *digest, const atomic_bool *cancel)
{
    char path[PATH_MAX];
    opd_error error;

    depot_path(depot, digest, path);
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

opd_status depot_begin(const struct depot *depot, struct parcel *parcel, opd_error *error)
{
    if (make_room(depot, parcel->size, error)) {
        return error->status;
    }
    if (mkdir(depot->draft, 0700) != 0) {
        return store_failure("create", depot->draft, error);
    }
    return parcel_create(parcel, depot->draft, error);
}

/* Nothing is flushed to disk: what a power cut damages, depot_has() finds. */
opd_status depot_commit(const struct depot *depot, const struct parcel *parcel,
                        const atomic_bool *cancel, opd_error *error)
{
    char path[PATH_MAX];

    depot_path(depot, parcel->digest, path);
    if (verify(depot->draft, parcel->digest, cancel, error)) {
        return error->status;
    }
    return rename(depot->draft, path) == 0 ? OPD_OK : store_failure("create", path, error);
}

void depot_discard(const struct depot *depot)
{
    tree_remove(depot->draft);
}

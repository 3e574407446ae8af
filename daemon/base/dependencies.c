#include "daemon/base/dependencies.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEPFILE "%s.d"

enum {
    STAMP_DIGITS = 16 /* a depfile's record is these, the path and a zero byte */
};

uint64_t file_stamp(const char *path, struct stat *facts)
{
    if (stat(path, facts) != 0 && lstat(path, facts) != 0) {
        *facts = (struct stat){0};
        return 0;
    }
    uint64_t numbers[] = {
        hash_bytes(path, strlen(path)),   facts->st_ino,
        (uint64_t)facts->st_size,         (uint64_t)facts->st_mtim.tv_sec,
        (uint64_t)facts->st_mtim.tv_nsec, (uint64_t)facts->st_ctim.tv_sec,
        (uint64_t)facts->st_ctim.tv_nsec,
    };
    return hash_bytes(numbers, sizeof numbers);
}

opd_status dependencies_add(struct dependencies *dependencies, const char *path, uint64_t stamp,
                            opd_error *error)
{
    size_t length = strlen(path);

    if (map_find(&dependencies->by_path, path, length)) {
        return OPD_OK;
    }
    struct dependency *added = pool_allocate(&dependencies->pool, 1, sizeof *added + length + 1);
    if (!added ||
        !map_put(&dependencies->by_path, memcpy(added->path, path, length + 1), length, added)) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    added->next = dependencies->first;
    added->stamp = stamp;
    dependencies->first = added;
    return OPD_OK;
}

opd_status dependencies_add_now(struct dependencies *dependencies, const char *path,
                                opd_error *error)
{
    struct stat facts;

    return dependencies_add(dependencies, path, file_stamp(path, &facts), error);
}

void dependencies_fini(struct dependencies *dependencies)
{
    map_fini(&dependencies->by_path);
    pool_fini(&dependencies->pool);
    *dependencies = (struct dependencies){0};
}

opd_status depfile_append(const char *snapshot, const char *path, opd_error *error)
{
    char depfile[PATH_MAX];
    char record[STAMP_DIGITS + PATH_MAX];
    struct stat facts;

    (void)snprintf(depfile, sizeof depfile, DEPFILE, snapshot);
    (void)snprintf(record, sizeof record, "%0*" PRIx64 "%s", STAMP_DIGITS, file_stamp(path, &facts),
                   path);
    ssize_t size = (ssize_t)strlen(record) + 1;

    errno = ENOSPC; /* for a short write */
    int file = open(depfile, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    opd_status status = file >= 0 && write(file, record, (size_t)size) == size
                            ? OPD_OK
                            : OPD_FAIL(error, OPD_UNAVAILABLE,
                                       "cannot write to the state folder: %s", strerror(errno));
    if (file >= 0) {
        (void)close(file);
    }
    return status;
}

opd_status depfile_take(const char *snapshot, struct dependencies *dependencies, opd_error *error)
{
    char depfile[PATH_MAX];
    char *record = NULL;
    size_t capacity = 0;
    opd_status status = OPD_OK;

    (void)snprintf(depfile, sizeof depfile, DEPFILE, snapshot);
    FILE *file = fopen(depfile, "re");
    if (!file && errno == ENOENT) {
        return OPD_OK;
    }
    for (ssize_t size; file && !status && (size = getdelim(&record, &capacity, 0, file)) > 0;) {
        char digits[STAMP_DIGITS + 1] = "";

        /* A full disk may have cut the last one short, and then the load has failed. */
        if (size > STAMP_DIGITS && record[size - 1] == '\0') {
            memcpy(digits, record, STAMP_DIGITS);
            status = dependencies_add(dependencies, record + STAMP_DIGITS,
                                      strtoull(digits, NULL, 16), error);
        }
    }
    if (!status && (!file || !feof(file))) {
        status =
            OPD_FAIL(error, OPD_UNAVAILABLE, "cannot read the state folder: %s", strerror(errno));
    }
    if (file) {
        (void)fclose(file);
        (void)unlink(depfile);
    }
    free(record);
    return status;
}

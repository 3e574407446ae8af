#include "proto/util/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/util/text.h"

enum {
    FIRST_CAPACITY = 64 << 10
};

opd_status file_status(int cause)
{
    switch (cause) {
    case ENOENT:
    case ENOTDIR:
        return OPD_NOT_FOUND;
    case EACCES:
        return OPD_PERMISSION_DENIED;
    case ELOOP:
    case ENAMETOOLONG:
        return OPD_INVALID_ARGUMENT;
    default:
        return OPD_UNAVAILABLE;
    }
}

opd_status file_read_all(int file, size_t max_bytes, char **data, size_t *size, opd_error *error)
{
    opd_status status = OPD_OK;
    size_t capacity = 0;

    *data = NULL;
    *size = 0;
    for (ssize_t count = 1; count > 0 && !status;) {
        if (*size == capacity) {
            capacity = capacity ? 2 * capacity : FIRST_CAPACITY;
            char *grown = realloc(*data, capacity);
            if (!grown) {
                status = OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
                break;
            }
            *data = grown;
        }
        count = TEMP_FAILURE_RETRY(read(file, *data + *size, capacity - *size));
        if (count < 0) {
            status = OPD_FAIL(error, OPD_UNAVAILABLE, "cannot read it: %s", strerror(errno));
        } else if ((*size += (size_t)count) > max_bytes) {
            status = OPD_FAIL(error, OPD_TOO_LARGE, "it is longer than %zu bytes", max_bytes);
        }
    }
    if (status) {
        free(*data);
        *data = NULL;
    } else {
        (*data)[*size] = '\0';
    }
    return status;
}

static opd_status read_regular(int file, size_t max_bytes, char **data, size_t *size,
                               opd_error *error)
{
    struct stat facts;

    if (fstat(file, &facts) != 0 || !S_ISREG(facts.st_mode) || (size_t)facts.st_size > max_bytes) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected a regular file of at most %zu MiB",
                        max_bytes >> 20);
    }
    opd_status status = file_read_all(file, max_bytes, data, size, error);
    if (!status && *size != (size_t)facts.st_size) {
        free(*data);
        return OPD_FAIL(error, OPD_UNAVAILABLE, "it changed while it was read");
    }
    return status;
}

opd_status file_load(const char *path, size_t max_bytes, char **data, size_t *size,
                     opd_error *error)
{
    int file = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);

    if (file < 0) {
        opd_status status = file_status(errno);

        return OPD_FAIL(error, status, "cannot read %s: %s", path, strerror(errno));
    }
    opd_status status = read_regular(file, max_bytes, data, size, error);
    (void)close(file);
    return status ? error_prefix(error, "%s: ", path) : OPD_OK;
}

opd_status file_replace(const char *path, const void *data, size_t size, opd_error *error)
{
    char temporary[PATH_MAX];

    errno = ENAMETOOLONG;
    int file = snprintf(temporary, sizeof temporary, "%s.XXXXXX", path) < PATH_MAX
                   ? mkostemp(temporary, O_CLOEXEC)
                   : -1;
    if (file < 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot write %s: %s", path, strerror(errno));
    }
    errno = ENOSPC; /* for a short write */
    bool done = write(file, data, size) == (ssize_t)size && fsync(file) == 0 &&
                rename(temporary, path) == 0;
    if (!done) {
        opd_error_set(error, OPD_UNAVAILABLE, "cannot write %s: %s", path, strerror(errno));
        (void)unlink(temporary);
    }
    (void)close(file);
    return done ? OPD_OK : OPD_UNAVAILABLE;
}

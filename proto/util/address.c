#include "proto/util/address.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* After su or sudo the variable may name another user's folder. */
static const char *runtime_folder(void)
{
    const char *path = secure_getenv("XDG_RUNTIME_DIR");
    struct stat status;

    if (!path || path[0] != '/' || stat(path, &status) != 0) {
        return NULL;
    }
    return S_ISDIR(status.st_mode) && status.st_uid == geteuid() ? path : NULL;
}

opd_status address_folder(char *path, size_t capacity, bool create, opd_error *error)
{
    const char *runtime = runtime_folder();
    unsigned user = geteuid();
    struct stat status;

    int length = runtime ? snprintf(path, capacity, "%s/opd", runtime)
                         : snprintf(path, capacity, "/tmp/opd-%u", user);
    if (length < 0 || (size_t)length >= capacity) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "XDG_RUNTIME_DIR is too long");
    }
    if (create && mkdir(path, 0700) != 0 && errno != EEXIST) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot create %s: %s", path, strerror(errno));
    }
    if (lstat(path, &status) != 0) {
        return errno == ENOENT && !create
                   ? OPD_OK
                   : OPD_FAIL(error, OPD_UNAVAILABLE, "cannot use %s: %s", path, strerror(errno));
    }
    if (!S_ISDIR(status.st_mode) || status.st_uid != user || (status.st_mode & 0077) != 0) {
        return OPD_FAIL(error, OPD_PERMISSION_DENIED,
                        "%s must be a folder of user %u with mode 0700; remove it, or name a "
                        "socket elsewhere",
                        path, user);
    }
    return OPD_OK;
}

opd_status address_default(char *url, size_t capacity, opd_error *error)
{
    char folder[PATH_MAX];
    opd_status status = address_folder(folder, sizeof folder, false, error);

    if (status != OPD_OK) {
        return status;
    }
    int length = snprintf(url, capacity, "ipc://%s/opd.sock", folder);
    if (length < 0 || (size_t)length >= capacity) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the socket's path in %s is too long", folder);
    }
    return OPD_OK;
}

/* A socket in a folder that this user may not search counts: connecting will say what to do. */
static bool may_exist(const char *url)
{
    struct stat status;

    return stat(url + strlen("ipc://"), &status) == 0 || errno == EACCES;
}

opd_status address_find(char *url, size_t capacity, const char *service, opd_error *error)
{
    opd_error own_error;
    opd_status status = address_default(url, capacity, &own_error);

    if ((status != OPD_OK || !may_exist(url)) && may_exist(service) && strlen(service) < capacity) {
        memcpy(url, service, strlen(service) + 1);
        return OPD_OK;
    }
    return status == OPD_OK ? OPD_OK : OPD_FAIL(error, status, "%s", own_error.message);
}

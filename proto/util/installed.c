#include "proto/util/installed.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* The length of the folders that both paths start with, up to a slash. */
static size_t common_folders(const char *a, const char *b)
{
    size_t common = 0;

    for (size_t i = 0; a[i] != '\0' && a[i] == b[i]; i++) {
        common = a[i] == '/' ? i : common;
    }
    return common;
}

/* Goes from the program to `target` as one would from its configured place. */
static bool relocate(const char *target, char *path, size_t capacity)
{
    static const char program[] = OPD_BINDIR "/program";
    size_t common = common_folders(program, target);
    char base[PATH_MAX] = {0};

    if (readlink("/proc/self/exe", base, sizeof base - 1) <= 0) {
        return false;
    }
    for (const char *at = program + common; *at != '\0'; at++) {
        if (at[0] == '/' && at[1] != '/') {
            char *slash = strrchr(base, '/');

            if (!slash) {
                return false;
            }
            *slash = '\0';
        }
    }
    int length = snprintf(path, capacity, "%s%s", base, target + common);
    return length > 0 && (size_t)length < capacity && access(path, F_OK) == 0;
}

void installed_path(enum installed what, char *path, size_t capacity)
{
    static const char *const targets[] = {
        [INSTALLED_DAEMON] = OPD_BINDIR "/opd",
        [INSTALLED_WORKER] = OPD_BINDIR "/opd-worker",
        [INSTALLED_CHECK] = OPD_PKGLIBEXECDIR "/opd-check",
        [INSTALLED_RELAY] = OPD_PKGLIBEXECDIR "/opd-relay",
        [INSTALLED_PLUGINS] = OPD_PLUGINDIR,
    };
    const char *target = targets[what];

    if (!relocate(target, path, capacity)) {
        (void)snprintf(path, capacity, "%s", target);
    }
}

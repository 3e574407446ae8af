#include "daemon/base/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/size.h"

void cgroup_read_numbers(const char *folder, const char *name, long long numbers[2])
{
    char path[PATH_MAX + 32];
    char line[64];

    numbers[0] = numbers[1] = 0;
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) {
        return;
    }
    if (fgets(line, sizeof line, file)) {
        char *rest;

        numbers[0] = strtoll(line, &rest, 10);
        numbers[1] = strtoll(rest, NULL, 10);
    }
    (void)fclose(file);
}

static bool lists(char *controllers, const char *controller)
{
    for (const char *name; (name = strsep(&controllers, ","));) {
        if (strcmp(name, controller) == 0) {
            return true;
        }
    }
    return false;
}

/* A line is NUMBER:CONTROLLERS:PATH, with no controllers for the unified hierarchy. */
static size_t least_of_line(char *line, const char *mount, const char *controller,
                            cgroup_measure *measure)
{
    char folder[PATH_MAX];
    size_t least = SIZE_MAX;

    (void)strsep(&line, ":");
    char *controllers = strsep(&line, ":");
    char *path = strsep(&line, "\n");
    if (!path) {
        return SIZE_MAX;
    }
    bool unified = controllers[0] == '\0';
    if (!unified && !lists(controllers, controller)) {
        return SIZE_MAX;
    }
    for (char *cut = path + strlen(path); cut; cut = strrchr(path, '/')) {
        *cut = '\0';
        (void)snprintf(folder, sizeof folder, "%s/%s%s", mount, unified ? "" : controller, path);
        least = size_min(least, measure(folder, unified));
    }
    return least;
}

size_t cgroup_least(const char *membership, const char *mount, const char *controller,
                    cgroup_measure *measure)
{
    char line[PATH_MAX];
    size_t least = SIZE_MAX;
    FILE *file = fopen(membership, "re");

    if (!file) {
        return SIZE_MAX;
    }
    while (fgets(line, sizeof line, file)) {
        least = size_min(least, least_of_line(line, mount, controller, measure));
    }
    (void)fclose(file);
    return least;
}

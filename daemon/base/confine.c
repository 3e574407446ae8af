#include "daemon/base/confine.h"

#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_LINKS = 40
};

void link_walk_init(struct link_walk *walk, const char *path)
{
    (void)snprintf(walk->file, PATH_MAX, "%s", path);
    walk->links = 0;
}

bool link_walk_next(struct link_walk *walk)
{
    char target[PATH_MAX];

    if (!walk->file[0] || walk->links++ > MAX_LINKS) {
        return false;
    }
    ssize_t length = readlink(walk->file, target, sizeof target - 1);
    if (!realpath(dirname(walk->file), walk->folder)) {
        return false;
    }
    target[length > 0 ? length : 0] = '\0';
    if (length <= 0 || snprintf(walk->file, PATH_MAX, "%s/%s", target[0] == '/' ? "" : walk->folder,
                                target) >= PATH_MAX) {
        walk->file[0] = '\0';
    }
    return true;
}

static bool is_under(const char *path, const char *folder)
{
    size_t length = strlen(folder);

    return strncmp(path, folder, length) == 0 && (path[length] == '/' || length == 1);
}

bool path_is_confined(const char *real, const char *root, const char *file)
{
    struct link_walk walk;

    if (root && realpath(root, walk.folder) && is_under(real, walk.folder)) {
        return true;
    }
    for (link_walk_init(&walk, file ? file : ""); link_walk_next(&walk);) {
        if (is_under(real, walk.folder)) {
            return true;
        }
    }
    return false;
}

bool path_leaves_folder(const char *path)
{
    for (const char *part = path; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");

        if (length == 2 && part[0] == '.' && part[1] == '.') {
            return true;
        }
        part += length;
    }
    return path[0] == '/';
}

#include "daemon/server/models/tripwire.h"

#include <dirent.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "daemon/base/size.h"

#define ZFS_MAGIC 0x2fc12fc1

enum {
    MOST_WATCHES = 4096, /* the user's other programs draw on the same quota */
    MOST_HOPS = 8,       /* of links that lead to links */

    REPLACED = IN_DELETE_SELF | IN_MOVE_SELF,
    CHANGED = REPLACED | IN_ATTRIB | IN_MODIFY | IN_CLOSE_WRITE | IN_CREATE | IN_DELETE | IN_MOVE,
};

void tripwire_init(struct tripwire *wire)
{
    *wire = (struct tripwire){.fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC)};
}

void tripwire_fini(struct tripwire *wire)
{
    if (wire->fd >= 0) {
        (void)close(wire->fd);
    }
}

bool tripwire_reset(struct tripwire *wire)
{
    char events[16 << 10];
    bool tripped = false;

    while (wire->fd >= 0 && read(wire->fd, events, sizeof events) > 0) {
        tripped = true;
    }
    return tripped;
}

void tripwire_clear(struct tripwire *wire)
{
    for (int watch = wire->last; wire->first > 0 && watch >= wire->first; watch--) {
        (void)inotify_rm_watch(wire->fd, watch);
    }
    (void)tripwire_reset(wire);
    *wire = (struct tripwire){.fd = wire->fd, .whole = wire->fd >= 0};
}

/* Whether every change to it goes through this kernel. */
static bool is_local(const char *path)
{
    static const uint32_t kinds[] = {
        EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC,      BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC,
        ZFS_MAGIC,        TMPFS_MAGIC,          RAMFS_MAGIC,       OVERLAYFS_SUPER_MAGIC,
        SQUASHFS_MAGIC,   EROFS_SUPER_MAGIC_V1,
    };
    struct statfs system;
    bool local = false;

    if (statfs(path, &system) != 0) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        local |= (uint32_t)system.f_type == kinds[i];
    }
    return local;
}

/* The kernel numbers watches in the order of their making. */
static void watch(struct tripwire *wire, const char *path, uint32_t events)
{
    if (!wire->whole) {
        return;
    }
    int number = inotify_add_watch(wire->fd, path, events | IN_MASK_ADD);

    wire->first = wire->first > 0 ? wire->first : number;
    wire->last = number > wire->last ? number : wire->last;
    wire->whole = number >= wire->first && number > 0 && number - wire->first < MOST_WATCHES &&
                  ((events & IN_DONT_FOLLOW) || is_local(path));
}

/* Covers each step of the path after its first `known` bytes. False if it leads nowhere. */
/* NOLINTNEXTLINE(misc-no-recursion): `hops` bounds it */
static bool cover_way(struct tripwire *wire, const char *path, size_t known, int hops)
{
    for (size_t start = known, end; wire->whole && path[start += strspn(path + start, "/")];
         start = end) {
        char step[PATH_MAX];
        char target[PATH_MAX];
        struct stat file;

        end = start + strcspn(path + start, "/");
        (void)snprintf(step, sizeof step, "%.*s", (int)end, path);
        if (lstat(step, &file) != 0) {
            (void)snprintf(step, sizeof step, "%.*s.", (int)start, path);
            watch(wire, step, CHANGED);
            return false;
        }
        if (!S_ISLNK(file.st_mode)) {
            watch(wire, step, REPLACED);
            continue;
        }
        watch(wire, step, REPLACED | IN_ATTRIB | IN_DONT_FOLLOW);
        ssize_t size = readlink(step, target, sizeof target);
        int kept = size > 0 && target[0] == '/' ? 0 : (int)start;

        wire->whole =
            wire->whole && size > 0 && hops < MOST_HOPS &&
            snprintf(step, sizeof step, "%.*s%.*s", kept, path, (int)size, target) < PATH_MAX;
        if (!cover_way(wire, step, (size_t)kept, hops + 1)) {
            return false;
        }
    }
    return wire->whole;
}

/* NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it */
static void cover_tree(struct tripwire *wire, const char *path, size_t known, int depth)
{
    if (!cover_way(wire, path, known, 0)) {
        return;
    }
    watch(wire, path, CHANGED);
    DIR *folder = depth > 0 ? opendir(path) : NULL;

    if (!folder) {
        return;
    }
    for (const struct dirent *entry; wire->whole && (entry = readdir(folder));) {
        char inner[PATH_MAX];

        wire->whole = snprintf(inner, sizeof inner, "%s/%s", path, entry->d_name) < PATH_MAX;
        if (entry->d_name[0] != '.' && wire->whole) {
            cover_tree(wire, inner, strlen(path), depth - 1);
        }
    }
    (void)closedir(folder);
}

void tripwire_cover(struct tripwire *wire, const char *path, int depth)
{
    wire->whole = wire->whole && strlen(path) < PATH_MAX - 1;
    cover_tree(wire, path, 0, depth);
}

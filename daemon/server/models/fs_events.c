#include "daemon/server/models/fs_events.h"

#include <limits.h>
#include <linux/magic.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <time.h>
#include <unistd.h>

#include "daemon/base/size.h"
#include "daemon/server/core/list.h"

#define ZFS_MAGIC 0x2fc12fc1
#define NTFS3_MAGIC 0x7366746e
#define BCACHEFS_MAGIC 0xca451a4e
#define UBIFS_MAGIC 0x24051905

enum {
    MOST_WATCHES = 4096, /* the user's other programs draw on the same quota */
    MOST_HOPS = 8,       /* of links that lead to links */

    REPLACED = IN_DELETE_SELF | IN_MOVE_SELF,
    CHANGED = REPLACED | IN_ATTRIB | IN_MODIFY | IN_CLOSE_WRITE | IN_CREATE | IN_DELETE | IN_MOVE,
    USED = CHANGED | IN_OPEN | IN_CLOSE_NOWRITE,
};

/* A file that is open, or was written and not closed. It goes by its folder's watch and its name,
 * which shows a new file from its start, or by its own watch, which shows it under any name. */
struct file_in_use {
    LIST_ENTRY(file_in_use) link;
    int watch;
    unsigned opens;
    bool written;
    struct timespec last_change; /* the events account for its changes up to then */
    char name[];
};

struct watch_number {
    struct watch_number *next;
    int number;
};

/* Events. */

void fs_events_init(struct fs_events *events)
{
    *events = (struct fs_events){.fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC)};
    (void)clock_gettime(CLOCK_REALTIME, &events->last_change);
}

/* Watch 0 stands for all. */
static void forget_watch(struct fs_events *events, int watch)
{
    FOR_EACH_IN_LIST (file, &events->in_use, link) {
        if (watch == 0 || file->watch == watch) {
            LIST_REMOVE(file, link);
            free(file);
        }
    }
}

void fs_events_fini(struct fs_events *events)
{
    forget_watch(events, 0);
    if (events->fd >= 0) {
        (void)close(events->fd);
    }
}

static struct file_in_use *find(const struct fs_events *events, int watch, const char *name)
{
    struct file_in_use *file = LIST_FIRST(&events->in_use);

    while (file && (file->watch != watch || strcmp(file->name, name) != 0)) {
        file = LIST_NEXT(file, link);
    }
    return file;
}

static void note_use(struct fs_events *events, int watch, const char *name, uint32_t mask)
{
    struct file_in_use *file = find(events, watch, name);

    if (!file && mask & (IN_OPEN | IN_MODIFY)) {
        size_t size = strlen(name) + 1;

        file = calloc(1, sizeof *file + size);
        if (!file) {
            events->overflowed = true;
            return;
        }
        file->watch = watch;
        file->last_change = events->last_change;
        memcpy(file->name, name, size);
        LIST_INSERT_HEAD(&events->in_use, file, link);
    }
    if (!file) {
        return;
    }
    if (mask & CHANGED) {
        file->last_change = events->last_change;
    }
    file->opens += (mask & IN_OPEN) != 0;
    file->opens -= mask & IN_CLOSE && file->opens > 0;
    file->written = mask & IN_MODIFY || (file->written && !(mask & IN_CLOSE_WRITE));
    if (mask & (IN_DELETE | IN_MOVE) || (file->opens == 0 && !file->written)) {
        LIST_REMOVE(file, link);
        free(file);
    }
}

bool fs_events_read(struct fs_events *events)
{
    alignas(struct inotify_event) char buffer[16 << 10];
    uint32_t seen = 0;

    for (ssize_t size; (size = read(events->fd, buffer, sizeof buffer)) > 0;) {
        for (const char *at = buffer; at < buffer + size;) {
            const struct inotify_event *event = (const void *)at;

            if (event->mask & CHANGED) {
                (void)clock_gettime(CLOCK_REALTIME, &events->last_change);
            }
            if (event->mask & IN_Q_OVERFLOW) {
                forget_watch(events, 0);
                events->overflowed = true;
            } else if (event->mask & IN_IGNORED) {
                forget_watch(events, event->wd);
            } else if (!(event->mask & IN_ISDIR)) {
                note_use(events, event->wd, event->len ? event->name : "", event->mask);
            }
            seen |= event->mask;
            at += sizeof *event + event->len;
        }
    }
    return seen & (CHANGED | IN_Q_OVERFLOW | IN_UNMOUNT);
}

static bool is_after(struct timespec time, struct timespec other)
{
    return time.tv_sec != other.tv_sec ? time.tv_sec > other.tv_sec : time.tv_nsec > other.tv_nsec;
}

/* A write through a memory map raises no event, and shows only in the file's times.
 *
 * A write without an open came through a descriptor that is older than the watch, or it was a
 * change of the size or the time by path, which no close will follow. */
static enum file_writer writer_of(const struct file_in_use *file, const struct stat *facts)
{
    if (!file || file->opens == 0) {
        return file ? WRITER_UNKNOWN : WRITER_NONE;
    }
    bool mapped =
        is_after(facts->st_mtim, file->last_change) && is_after(facts->st_ctim, file->last_change);
    return file->written || mapped ? WRITER_OPEN : WRITER_MAYBE;
}

enum file_writer fs_events_writer(const struct fs_events *events, const struct file_watch *watch,
                                  const struct stat *facts)
{
    bool covered = watch->own && watch->folder && !events->overflowed;
    enum file_writer by_inode = writer_of(find(events, watch->own, ""), facts);
    enum file_writer by_name =
        watch->name ? writer_of(find(events, watch->folder, watch->name), facts) : 0;
    enum file_writer writer = by_inode > by_name ? by_inode : by_name;

    return writer == WRITER_NONE && !covered ? WRITER_UNKNOWN : writer;
}

/* Watches. */

bool file_is_local(const char *path)
{
    static const uint32_t kinds[] = {
        EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC,      BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC,
        ZFS_MAGIC,        TMPFS_MAGIC,          RAMFS_MAGIC,       OVERLAYFS_SUPER_MAGIC,
        SQUASHFS_MAGIC,   EROFS_SUPER_MAGIC_V1, MSDOS_SUPER_MAGIC, EXFAT_SUPER_MAGIC,
        NTFS3_MAGIC,      BCACHEFS_MAGIC,       UBIFS_MAGIC,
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

static bool has_number(const struct watch_set *set, int number)
{
    return map_find(&set->numbers, &number, sizeof number) != NULL;
}

/* The kernel gives a file that is watched already the same number again. */
static int watch(struct watch_set *set, const char *path, uint32_t events)
{
    bool has_room = set->fd >= 0 && set->numbers.count < MOST_WATCHES;
    int number = has_room ? inotify_add_watch(set->fd, path, events | IN_MASK_ADD) : -1;

    if (number > 0 && !has_number(set, number)) {
        struct watch_number added = {set->first, number};
        struct watch_number *kept = pool_copy(&set->pool, &added, 1, sizeof added);

        set->first = kept ? kept : set->first;
        set->partial |= !kept || !map_put(&set->numbers, &kept->number, sizeof number, kept) ||
                        (!(events & IN_DONT_FOLLOW) && !file_is_local(path));
    }
    set->partial |= number <= 0;
    return number > 0 ? number : 0;
}

/* Watches each step of the path after its first `known` bytes. False if it leads nowhere. */
/* NOLINTNEXTLINE(misc-no-recursion): `hops` bounds it */
static bool watch_steps(struct watch_set *set, const char *path, size_t known, int hops)
{
    for (size_t start = known, end; path[start += strspn(path + start, "/")]; start = end) {
        char step[PATH_MAX];
        char target[PATH_MAX];
        struct stat file;

        end = start + strcspn(path + start, "/");
        (void)snprintf(step, sizeof step, "%.*s", (int)end, path);
        if (lstat(step, &file) != 0) {
            (void)snprintf(step, sizeof step, "%.*s.", (int)start, path);
            (void)watch(set, step, USED);
            return false;
        }
        if (!S_ISLNK(file.st_mode)) {
            (void)watch(set, step, REPLACED);
            continue;
        }
        (void)watch(set, step, REPLACED | IN_ATTRIB | IN_DONT_FOLLOW);
        ssize_t size = readlink(step, target, sizeof target);
        int kept = size > 0 && target[0] == '/' ? 0 : (int)start;

        if (size <= 0 || hops == MOST_HOPS ||
            snprintf(step, sizeof step, "%.*s%.*s", kept, path, (int)size, target) >= PATH_MAX) {
            set->partial = true;
            return false;
        }
        if (!watch_steps(set, step, (size_t)kept, hops + 1)) {
            return false;
        }
    }
    return true;
}

int watch_set_add(struct watch_set *set, const char *path, size_t known)
{
    return watch_steps(set, path, known, 0) ? watch(set, path, USED) : 0;
}

struct file_watch watch_set_add_file(struct watch_set *set, const char *path, size_t known)
{
    struct file_watch result = {.own = watch_set_add(set, path, known)};
    char real[PATH_MAX];
    char *name = result.own && realpath(path, real) ? strrchr(real, '/') : NULL;

    if (name) {
        result.name = pool_string(&set->pool, name + 1);
        name[1] = '\0';
        result.folder = result.name ? watch(set, real, USED) : 0;
    }
    return result;
}

void watch_set_fini(struct watch_set *set, const struct watch_set *next)
{
    for (const struct watch_number *one = set->first; next && one; one = one->next) {
        if (!has_number(next, one->number)) {
            (void)inotify_rm_watch(set->fd, one->number);
        }
    }
    map_fini(&set->numbers);
    pool_fini(&set->pool);
}

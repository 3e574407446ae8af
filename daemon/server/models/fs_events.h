/* What inotify tells of files: that they may have changed, and that somebody is writing one.
 *
 * The loop's thread reads the events. Any one thread at a time may add to a set of watches. */
#ifndef SERVER_MODELS_FS_EVENTS_H
#define SERVER_MODELS_FS_EVENTS_H

#include <sys/queue.h>
#include <sys/stat.h>

#include "daemon/base/map.h"
#include "daemon/base/pool.h"

/* Whether somebody is writing a file, from the least reason to wait to the most. */
enum file_writer {
    WRITER_NONE,
    WRITER_UNKNOWN, /* one could not be seen, as on a network file system */
    WRITER_MAYBE,   /* it is open, and inotify does not tell what for until the first write */
    WRITER_OPEN,
};

struct fs_events {
    int fd;          /* -1 without inotify */
    bool overflowed; /* events were lost; the owner clears it when that no longer matters */
    struct timespec last_change; /* when an event last told of one, in any file */
    LIST_HEAD(, file_in_use) in_use;
};

/* The watches that one look at the files needs. It starts zeroed but for `fd`. */
struct watch_set {
    int fd;
    bool partial; /* a change could pass unseen */
    struct watch_number *first;
    struct map numbers;
    struct pool pool;
};

/* How to ask the events about one file. Watches are numbered from 1, and 0 is none. */
struct file_watch {
    int own;
    int folder; /* of its real path */
    const char *name;
};

void fs_events_init(struct fs_events *events);
void fs_events_fini(struct fs_events *events);

/* Takes the events that wait. Returns whether anything has changed. */
bool fs_events_read(struct fs_events *events);

enum file_writer fs_events_writer(const struct fs_events *events, const struct file_watch *watch,
                                  const struct stat *facts);

/* Watches a file or a folder, which need not exist, and each folder and link on the way to it after
 * the path's first `known` bytes. Returns its own watch. */
int watch_set_add(struct watch_set *set, const char *path, size_t known);

/* Also watches a file's writers. The result lives as long as the set. */
struct file_watch watch_set_add_file(struct watch_set *set, const char *path, size_t known);

/* Removes the watches that `next` lacks. For NULL it removes none. */
void watch_set_fini(struct watch_set *set, const struct watch_set *next);

/* Whether every change to a file goes through this kernel. */
bool file_is_local(const char *path);

#endif

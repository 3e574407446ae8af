/* The state of some files at one moment, and whether anybody was writing them. Each is watched
 * before it is looked at, so a change shows in the set or in the events. One thread may use a set
 * at a time. */
#ifndef SERVER_MODELS_FILE_SET_H
#define SERVER_MODELS_FILE_SET_H

#include <stdint.h>
#include <sys/stat.h>

#include "daemon/server/models/fs_events.h"

struct file_state {
    const char *path;
    uint64_t stamp;
    struct stat facts;
    bool is_local;
    bool has_answer; /* the kernel said whether it is open for writing */
    bool is_open;
    bool has_holes;
    struct file_watch watch;

    /* Files that are named after it, as copy tools name the one that is to replace it. */
    struct file_state *temporaries;
    struct file_state *next_temporary;
    struct file_state *next;
};

struct file_set {
    const char *root; /* a folder that is watched already, with the way to it; or NULL */
    bool failed;      /* memory ran out */
    struct watch_set watches;
    struct file_state *first;
    struct map by_path;
    struct pool pool;
};

/* `inotify` is a descriptor, or -1. */
void file_set_init(struct file_set *set, int inotify);

/* Removes the watches that `next` lacks. For NULL it removes none. */
void file_set_fini(struct file_set *set, const struct file_set *next);

/* The file need not exist. NULL if out of memory. */
struct file_state *file_set_add(struct file_set *set, const char *path);
void file_set_watch_folder(struct file_set *set, const char *path);

/* Finds the temporaries of all the files. */
void file_set_add_temporaries(struct file_set *set);

/* NULL if it was never added. */
const struct file_state *file_set_find(const struct file_set *set, const char *path);

/* On the thread that reads the events. */
enum file_writer file_writer(const struct file_state *file, const struct fs_events *events);

#endif

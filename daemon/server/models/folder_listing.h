/* What a models folder holds at one moment. One thread may use a listing at a time. */
#ifndef SERVER_MODELS_FOLDER_LISTING_H
#define SERVER_MODELS_FOLDER_LISTING_H

#include <opd/types.h>

#include "daemon/server/models/file_set.h"

/* Tells one set of files from another after a restart too, when inodes may have new numbers. */
struct fingerprint {
    int64_t bytes;
    int64_t times; /* the sum of the times of the last changes, in nanoseconds, modulo 2^63 */
};

struct file_list {
    const struct file_state **items;
    size_t count;
};

struct listing_entry {
    const char *name;
    int64_t version; /* 0: the name's folder cannot be read, so its versions are unknown */
    const char *path;
    const opd_error *fault; /* why it cannot be loaded, or NULL */
    bool is_foreign;        /* it has no ONNX file, and a config.pbtxt that says so */
    bool is_pipeline;       /* `path` is a pipeline's file, or an ensemble's config.pbtxt */

    struct file_list files;         /* that their names tie to it, present or not */
    size_t certain_files;           /* the first of those, which every load looks for */
    uint64_t stamp;                 /* of them all */
    struct fingerprint fingerprint; /* of those that are this version's alone */
};

/* Of something in the folder that is not served. */
struct listing_warning {
    const char *name; /* of the model that it concerns */
    const char *text;
    const char *path;
    const char *real_path; /* set if the warning holds only while no model uses the file */

    /* For the owner. */
    int64_t since_ns;
    bool logged;
};

struct listing {
    opd_error error;  /* unless its status is OPD_OK, there are no entries and no warnings */
    const char *root; /* the folder's real path */
    struct listing_entry *entries; /* by name, then from the highest version down */
    size_t count;
    bool is_repository; /* a model has a config.pbtxt */
    struct listing_warning *warnings;
    size_t warning_count;
    struct file_set files; /* those of the entries, and those that were tracked */
    const char **tracked;
    size_t tracked_count;
    struct pool pool;
};

/* The entries of one name. */
struct listing_versions {
    const struct listing_entry *entries;
    size_t count;
};

/* `inotify` is the descriptor that is to watch what is listed, or -1. */
void listing_init(struct listing *listing, int inotify);

/* Removes the watches that `next` lacks. For NULL it removes none. */
void listing_fini(struct listing *listing, const struct listing *next);

/* Before listing_read(): has it look at a file that may lie anywhere. */
void listing_track(struct listing *listing, const char *path);

void listing_read(struct listing *listing, const char *folder);

struct listing_versions listing_find(const struct listing *listing, const char *name);

/* NULL if there is none. */
const struct listing_entry *versions_find(struct listing_versions versions, int64_t version);

#endif

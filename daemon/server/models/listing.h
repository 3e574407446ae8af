/* What a models folder holds at one moment. It reads no file, and any thread may call it. */
#ifndef SERVER_MODELS_LISTING_H
#define SERVER_MODELS_LISTING_H

#include <opd/types.h>

#include "daemon/base/map.h"
#include "daemon/base/pool.h"

/* Hashes of what stat() says of files, with links followed, so that a swapped link shows. */
struct stamp {
    uint64_t own;  /* the model's file, and those that its name ties to it */
    uint64_t near; /* files beside it that belong to no model by name, but that it may name */
};

struct entry {
    const char *name;
    int64_t version; /* 0: the name's folder cannot be read, so its versions are unknown */
    const char *path;
    struct stamp stamp;
    const char *fault; /* why it cannot be loaded, or NULL */
};

struct warning {
    const char *name; /* of the model that it concerns */
    const char *text;
    unsigned age; /* for the owner */
};

struct tracked {
    const char *path;
    uint64_t stamp;
    struct tracked *next;
};

enum {
    LISTING_DATA_DEPTH = 2, /* of the folders in a version's folder that are looked into */
    LISTING_DEPTH = 3 + LISTING_DATA_DEPTH, /* of the deepest name that counts */
};

/* A zeroed listing is empty, and ready to be read. */
struct listing {
    opd_error error;       /* unless its status is OPD_OK, the listing is empty */
    const char *root;      /* the folder's real path */
    struct entry *entries; /* by name, then from the highest version down */
    size_t count;
    struct warning *warnings;
    size_t warning_count;
    struct map tracked; /* from paths to their stamps */
    struct tracked *files;
    struct pool pool;
};

/* The entries of one name. */
struct versions {
    const struct entry *entries;
    size_t count;
};

/* Before listing_read(): has it stamp a file that may lie anywhere. */
void listing_track(struct listing *listing, const char *path);

/* Call listing_fini() whatever the result. */
void listing_read(struct listing *listing, const char *folder);
void listing_fini(struct listing *listing);

/* Adds a tracked file's stamp to `*stamp`. False if it is not tracked. */
bool listing_add_stamp(const struct listing *listing, const char *path, uint64_t *stamp);

/* That of any file, now; 0 if it is missing. */
uint64_t file_stamp(const char *path);

struct versions listing_find(const struct listing *listing, const char *name);

/* NULL if there is none. */
const struct entry *versions_find(struct versions versions, int64_t version);

#endif

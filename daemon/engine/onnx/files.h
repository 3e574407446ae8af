/* The files behind one model: the user's own, or their snapshot.
 *
 * A snapshot holds two files, so that a model needs two descriptors however many files it came in.
 * `model.onnx` is a plain copy. `external` is a row of records, each a struct record, a location as
 * the model spells it, and, the first time that a file is named, its contents. */
#ifndef ONNX_FILES_H
#define ONNX_FILES_H

#include <limits.h>

#include "daemon/base/map.h"
#include "daemon/base/pool.h"
#include "daemon/engine/graph/constant.h"

struct onnx_source {
    const char *path; /* the user's file, which messages name */
    const char *root; /* external data may lie under this folder too; or NULL */
    /* A folder for a private copy of the file and its external data. If it exists, only it is read.
     * If not, it is created, atomically, and only if reading succeeds. NULL: read in place. */
    const char *snapshot;
};

struct extent {
    struct store *store;
    uint64_t offset;
    uint64_t size;
};

struct files {
    const struct onnx_source *source;
    struct store *model;
    struct store *external;  /* the snapshot's; NULL when reading in place */
    char draft[PATH_MAX];    /* the folder of a snapshot that is being made, or "" */
    struct store *loose[32]; /* files that are read in place */
    size_t loose_count;
    struct store *overflow; /* a temporary file that takes the rest of them */
    struct map by_location; /* to struct extent */
    struct map by_inode;
    struct pool pool;
};

/* Call files_fini() whatever the result. */
opd_status files_open(struct files *files, const struct onnx_source *source, opd_error *error);

/* Finds a file of external data. The extent lives until files_fini(). */
opd_status files_find(struct files *files, const char *location, const struct extent **extent,
                      opd_error *error);

/* Puts a new snapshot in its place. `existed` tells that another worker's was there first. */
opd_status files_commit(struct files *files, bool *existed, opd_error *error);

void files_fini(struct files *files);

/* Opens a regular file without ever blocking. */
opd_status file_open(const char *path, struct store **store, opd_error *error);

/* Opens the user's file of external data, if it lies where such a file may. */
opd_status external_open(const struct onnx_source *source, const char *location,
                         struct store **store, opd_error *error);

#endif

/* The files that a model was read from, or looked for and missed, each with its state just before.
 *
 * Only a graph tells where its external data lies, and opd never parses one. So the process that
 * makes a snapshot lists those files in a depfile beside it, as a compiler does for make. */
#ifndef BASE_DEPENDENCIES_H
#define BASE_DEPENDENCIES_H

#include <opd/types.h>
#include <sys/stat.h>

#include "daemon/base/map.h"
#include "daemon/base/pool.h"

struct dependency {
    struct dependency *next;
    uint64_t stamp;
    char path[];
};

/* Zeroed, they are empty and ready. */
struct dependencies {
    struct dependency *first;
    struct map by_path;
    struct pool pool;
};

/* A hash of what stat() says of a file, with links followed, so that a swapped link shows. For a
 * missing file it is 0, and `facts` is zeroed. */
uint64_t file_stamp(const char *path, struct stat *facts);

/* A file that is there already keeps its stamp. */
opd_status dependencies_add(struct dependencies *dependencies, const char *path, uint64_t stamp,
                            opd_error *error);

/* The same, for a file that is about to be read. */
opd_status dependencies_add_now(struct dependencies *dependencies, const char *path,
                                opd_error *error);

void dependencies_fini(struct dependencies *dependencies);

/* Lists a file that is about to be read for a snapshot. Several processes may do so at once. */
opd_status depfile_append(const char *snapshot, const char *path, opd_error *error);

/* Adds what a snapshot's depfile lists, if it has one, and removes it. */
opd_status depfile_take(const char *snapshot, struct dependencies *dependencies, opd_error *error);

#endif

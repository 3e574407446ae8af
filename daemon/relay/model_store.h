/* The models that a remote worker has received: STATE/store/DIGEST/, each a snapshot. It is bounded
 * in bytes, and drops first what was used longest ago. One thread uses it at a time. */
#ifndef RELAY_DEPOT_H
#define RELAY_DEPOT_H

#include <limits.h>

#include "daemon/remote/parcel.h"

struct depot {
    char state_folder[PATH_MAX]; /* absolute */
    char folder[PATH_MAX];       /* private, and locked by `descriptor` */
    char draft[PATH_MAX];
    int descriptor;
    uint64_t max_bytes;
};

/* On failure there is nothing to finish. */
opd_status depot_init(struct depot *depot, const char *state_folder, uint64_t max_bytes,
                      opd_error *error);
void depot_fini(struct depot *depot);

void depot_path(const struct depot *depot, const char *digest, char path[static PATH_MAX]);

/* Reads the model through, and removes it if it is damaged. */
bool depot_has(const struct depot *depot, const char *digest, const atomic_bool *cancel);

/* Makes room for an offered parcel, and creates its files for the caller to write. Commit checks
 * them and puts them in place. Call depot_discard() whatever the results. */
opd_status depot_begin(const struct depot *depot, struct parcel *parcel, opd_error *error);
opd_status depot_commit(const struct depot *depot, const struct parcel *parcel,
                        const atomic_bool *cancel, opd_error *error);
void depot_discard(const struct depot *depot);

#endif

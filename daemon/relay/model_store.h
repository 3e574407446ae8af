/* The models that a remote worker has received: STATE/store/DIGEST/, each a snapshot. It is bounded
 * in bytes, and drops first what was used longest ago. One thread uses it at a time. */
#ifndef RELAY_MODEL_STORE_H
#define RELAY_MODEL_STORE_H

#include <limits.h>

#include "daemon/link/manifest.h"

struct model_store {
    char state_folder[PATH_MAX]; /* absolute */
    char folder[PATH_MAX];       /* private, and locked by `descriptor` */
    char draft[PATH_MAX];
    int descriptor;
    uint64_t max_bytes;
};

/* The store stays locked until the process ends. */
opd_status model_store_init(struct model_store *store, const char *state_folder, uint64_t max_bytes,
                            opd_error *error);

void model_store_path(const struct model_store *store, const char *digest,
                      char path[static PATH_MAX]);

/* Reads the model through, and removes it if it is damaged. */
bool model_store_has(const struct model_store *store, const char *digest,
                     const atomic_bool *cancel);

/* Makes room for an offered model, and creates its files for the caller to write. Commit checks
 * them and puts them in place. Remove `draft` after a failure. */
opd_status model_store_begin(const struct model_store *store, struct manifest *manifest,
                             opd_error *error);
opd_status model_store_commit(const struct model_store *store, const struct manifest *manifest,
                              const atomic_bool *cancel, opd_error *error);

#endif

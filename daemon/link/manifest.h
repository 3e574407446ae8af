/* Lists the files of a model's snapshot for a transfer, in which they are laid end to end in the
 * order of their names. */
#ifndef LINK_MANIFEST_H
#define LINK_MANIFEST_H

#include <stdatomic.h>

#include "daemon/link/messages.h"

enum {
    MANIFEST_MAX_FILES = 8,
    MANIFEST_DIGEST_DIGITS = 64,
};

struct manifest_file {
    char name[64];
    uint64_t size;
    int descriptor; /* or -1 */
};

/* A zeroed one is empty. */
struct manifest {
    struct manifest_file files[MANIFEST_MAX_FILES];
    size_t count;
    uint64_t size;
    char digest[MANIFEST_DIGEST_DIGITS + 1]; /* SHA-256 of names, sizes and contents, in hex */
};

/* These two fill a manifest: from a folder, with its files open but no digest, or from an offer,
 * the other way round. Call manifest_fini() whatever the result. */
opd_status manifest_open(struct manifest *manifest, const char *folder, opd_error *error);
opd_status manifest_unpack(struct manifest *manifest, const struct link_message *offer,
                           opd_error *error);
void manifest_fini(struct manifest *manifest);

/* Adds the keys of an offer. */
void manifest_pack(const struct manifest *manifest, struct pack *pack);

/* Makes an offer's files in an empty folder, for the caller to write. */
opd_status manifest_create(struct manifest *manifest, const char *folder, opd_error *error);

/* Reads or writes a range, which must lie inside the files. */
opd_status manifest_transfer(const struct manifest *manifest, uint64_t offset, char *data,
                             size_t size, bool writing, opd_error *error);

/* Reads every file to set the digest, unless `cancel` is set meanwhile. */
opd_status manifest_hash(struct manifest *manifest, const atomic_bool *cancel, opd_error *error);

bool manifest_is_digest(const char *text);

#endif

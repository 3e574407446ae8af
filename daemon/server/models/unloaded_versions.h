/* The versions that `unload` keeps out although their files are there. They are saved in the state
 * folder, for each models folder, so that a restart undoes no rollback. */
#ifndef SERVER_MODELS_UNLOADED_VERSIONS_H
#define SERVER_MODELS_UNLOADED_VERSIONS_H

#include "daemon/server/models/folder_listing.h"

/* Zeroed, it is empty and ready. */
struct unloaded {
    struct unloaded_rule *first;
    bool by_default; /* every model is out until it is loaded, and nothing is saved */
    char *folder;    /* of its file */
};

/* Reads what an earlier daemon saved. */
opd_status unloaded_read(struct unloaded *unloaded, const char *state_folder,
                         const char *models_folder, opd_error *error);
opd_status unloaded_save(const struct unloaded *unloaded, opd_error *error);
void unloaded_fini(struct unloaded *unloaded);

/* Version 0 stands for every version, those to come too. One that is among `found` stays out only
 * while its files stay as they are there. */
opd_status unloaded_add(struct unloaded *unloaded, const char *name, int64_t version,
                        struct listing_versions found, opd_error *error);
opd_status unloaded_remove(struct unloaded *unloaded, const char *name, int64_t version,
                           opd_error *error);

bool unloaded_has(const struct unloaded *unloaded, const char *name, int64_t version);
bool unloaded_has_name(const struct unloaded *unloaded, const char *name);

/* Whether it has the entry's version, with these files. */
bool unloaded_keeps_out(const struct unloaded *unloaded, const struct listing_entry *entry);

/* Visits each name that is out as a whole, with version 0, and each other version that is out. */
void unloaded_each(const struct unloaded *unloaded,
                   void (*visit)(void *context, const char *name, int64_t version), void *context);

#endif

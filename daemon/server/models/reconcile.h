/* Brings the table of models in line with the folder, so that no mix of old and new files serves.
 *
 * All the files of one name change together. A change is taken up once none of them is open for
 * writing, and all have stayed the same for --settle-ms. Workers read them later still, and may
 * find more that they name, so they are checked again when the snapshot exists. */
#ifndef SERVER_MODELS_RECONCILE_H
#define SERVER_MODELS_RECONCILE_H

#include "daemon/server/models/folder_watch.h"
#include "daemon/server/models/model_table.h"

enum reconcile_mode {
    RECONCILE_SETTLED, /* the watch's own scans */
    RECONCILE_NOW,     /* somebody has said that the files are complete */
    RECONCILE_RETRY,   /* the same, and failed models are read again even if nothing changed */
};

/* Zeroed but for `models`, it is ready. */
struct reconciler {
    struct models *models;
    struct map changes; /* by name, those that are settling */
    struct pool pool;
};

void reconciler_fini(struct reconciler *reconciler);

/* Whether a name's files have changed, and have yet to settle. */
bool reconciler_is_waiting(const struct reconciler *reconciler, const char *name);

/* Returns whether no change is left to settle. */
bool reconcile(struct reconciler *reconciler, const struct folder_scan *scan,
               enum reconcile_mode mode);

/* Reads one version again, changed or not, unless these very files are loading. */
opd_status reconcile_load(struct models *models, const struct listing *listing,
                          const struct listing_entry *entry, opd_error *error);

/* Notes which versions of a name have lost their files. */
void reconcile_removed(struct models *models, const char *name, struct listing_versions found);

/* Fails unless a model's files are as they were when it was read, and are finished. */
opd_status reconcile_verify(const struct served_model *model, struct folder_watch *watch,
                            opd_error *error);

#endif

/* Loads one plugin with no daemon and tests its kernels, for `opctl check-plugin`. */
#ifndef CHECK_CHECK_PLUGIN_H
#define CHECK_CHECK_PLUGIN_H

#include "daemon/engine/model/model.h"

struct plugin_check {
    const char *file;
    const char *cases; /* the path of the message that cases.h describes, or NULL */
    const char *const *folders;
    size_t folder_count;
};

/* `host` has one thread, and `registry`, which is the engine's, has no plugin yet. On success it
 * has written a whole reply. An error names the file. */
opd_status check_plugin(struct engine *engine, struct registry *registry, opd_host *host,
                        const struct plugin_check *job, struct pack *reply, opd_error *error);

#endif

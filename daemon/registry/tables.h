/* Reads what a plugin declares, whichever revision of the ABI it was built with, and checks it. */
#ifndef REGISTRY_TABLES_H
#define REGISTRY_TABLES_H

#include "daemon/base/pool.h"
#include "daemon/registry/plugin.h"

struct tables {
    struct declaration *declarations;
    size_t declaration_count;
    struct kernel *kernels;
    size_t kernel_count;
};

/* Fills plugin->table, and gives `tables` entries from `pool` that are not yet linked. */
opd_status tables_read(struct tables *tables, struct plugin *plugin, const opd_plugin *source,
                       struct pool *pool, opd_error *error);

#endif

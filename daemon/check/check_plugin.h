/* Loads one plugin with no daemon, tries its kernels, and reports in one msgpack reply. */
#ifndef WORKER_CHECK_PLUGIN_H
#define WORKER_CHECK_PLUGIN_H

#include "daemon/worker/worker.h"

struct plugin_check {
    const char *file;
    const char *cases; /* the path of the message that cases.h describes, or NULL */
    const char *const *folders;
    size_t folder_count;
};

/* The worker has one thread and no plugin yet. Writes to standard output what `opctl check-plugin`
 * shows, and returns false if that could not be written. */
bool worker_check_plugin(struct worker *worker, const struct plugin_check *job);

#endif

/* Runs opd-check. opctl itself never loads a model or a plugin, so one that
 * crashes or hangs costs only that process. */
#ifndef OPCTL_IO_CHECKER_H
#define OPCTL_IO_CHECKER_H

#include "client/opctl/util/json.h"
#include "client/opctl/util/options.h"

struct checker_listener {
    /* `step` is NULL once opd-check has ended. */
    void (*progress)(void *context, const char *step, size_t done, size_t total);
    void *context;
};

/* Runs opd-check with the installed plugins, those of --plugins, and `task`, whose second word
 * is a file. Returns the successful reply that it printed, or fails. `listener` may be
 * NULL. Each report of progress starts the time limit anew. */
json_t *checker_run(const struct options *options, struct words task,
                    const struct checker_listener *listener);

#endif

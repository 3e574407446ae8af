/* A worker's start, as the process that started it follows it. See daemon/base/progress.h. */
#ifndef WORKER_STARTUP_H
#define WORKER_STARTUP_H

#include "daemon/base/quarantine.h"
#include "daemon/registry/registry.h"

struct startup {
    const char *skips[QUARANTINE_MAX];
    size_t skip_count;
    bool retry; /* the start before this one failed */
    bool followed;
    bool over;
};

/* Takes the value of --skip-plugin, PATH=REASON, and keeps it. */
opd_status startup_skip(struct startup *startup, const char *text, opd_error *error);

/* Has the registry name each plugin on the lifeline before it runs any of its code. */
void startup_begin(struct startup *startup, struct registry *registry);
void startup_past_plugins(const struct startup *startup);

/* From here on, the lifeline alone ends a worker whose parent has died, so that it parts in good
 * order. That death only wakes a worker that is stopped, which could not read the lifeline. */
void startup_end(struct startup *startup);

/* Tells the parent why the worker gives up. The parent logs a failed start, once for all tries. */
void startup_complain(const struct startup *startup, const char *message);

#endif

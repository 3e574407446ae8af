/* Whether a call could ever run, and whether it may wait now. */
#ifndef SERVER_CALLS_ADMISSION_H
#define SERVER_CALLS_ADMISSION_H

#include "daemon/server/calls/call.h"
#include "daemon/server/config/settings.h"

enum {
    ADMISSION_PREFIX = 2048, /* bytes of a message that admission_screen() reads */
    /* Samples without elements pass every limit on bytes, yet each one takes time. */
    ADMISSION_MAX_EMPTY_SAMPLES = 1 << 16,
};

/* Gives a lane's queue its limits. `settings` is NULL for run_op. */
void lane_configure(struct lane *lane, const struct config *config, const struct settings *settings,
                    bool batchable);

/* Adds a model's `limits` to the open map of a `describe` reply. */
void admission_pack_limits(const struct settings *settings, struct pack *pack);

/* Checks a call that needs a worker against its model, and sets its lane. */
opd_status admission_route(struct call *call, opd_error *error);

/* Adds the call to the queue, or else fails it. It may fail another to make room. */
void admission_enqueue(struct call *call, struct queue *queue);

/* These spare reading a request that would be refused for a full queue. They then return its lane
 * and set `error`. NULL promises nothing. */
const struct lane *admission_foresee(struct server *server, struct caller *caller,
                                     const char *model, int64_t version, opd_error *error);
const struct lane *admission_screen(struct server *server, struct caller *caller,
                                    const char prefix[static ADMISSION_PREFIX], opd_error *error);

#endif

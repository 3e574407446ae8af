/* Whether a call could ever run, and whether it may wait now. */
#ifndef SERVER_API_ADMISSION_H
#define SERVER_API_ADMISSION_H

#include "daemon/server/api/api_state.h"

enum {
    ADMISSION_PREFIX = 2048, /* bytes of a message that are enough for a precheck */
    /* Samples without elements pass every limit on bytes, yet each one takes time. */
    ADMISSION_MAX_EMPTY_SAMPLES = 1 << 16,
};

/* Checks a call that needs a worker against its model, and sets its queue. */
opd_status admission_route(struct api *api, struct rpc_call *call, opd_error *error);

/* Adds the call to the queue, or else fails it and returns false. It may fail another to make room.
 */
bool admission_enqueue(struct api *api, struct rpc_call *call, struct queue *queue);

/* These spare reading a request that would be refused for a full queue. They then count it, and
 * fail. Success promises nothing. */
opd_status admission_precheck(struct api *api, struct rpc_caller *caller, const char *model,
                              int64_t version, opd_error *error);
opd_status admission_precheck_prefix(struct api *api, struct rpc_caller *caller,
                                     const char prefix[static ADMISSION_PREFIX], opd_error *error);

#endif

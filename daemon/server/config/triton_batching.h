/* What a config.pbtxt's dynamic_batching means for a request: its priority and its time-out. */
#ifndef SERVER_CONFIG_TRITON_BATCHING_H
#define SERVER_CONFIG_TRITON_BATCHING_H

#include "daemon/server/config/triton_schema.h"

enum {
    /* The protocol's priority 1 is its highest, and 0 stands for this level unless a file says. */
    DEFAULT_PRIORITY_LEVEL = 2,
};

struct triton_wait {
    int64_t priority;   /* as the native protocol counts, so the default level is 0 */
    int64_t timeout_us; /* in the queue; 0 for none */
};

/* For a checked file. A fault's message starts with "LINE: ". */
opd_status triton_batching_check(const struct textproto_field *fields,
                                 struct triton_names *passed_over, opd_error *error);

/* For a request that asks for this level and time-out, or has 0. `fields` is NULL without a file.
 */
struct triton_wait triton_batching_wait(const struct textproto_field *fields, int64_t level,
                                        int64_t timeout_us);

#endif

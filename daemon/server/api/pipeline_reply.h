/* A run's own reply, from its memory to its last byte. The elements of its tensors come last, and
 * on the thread pool if they are many, so the reply may outlast its run. */
#ifndef SERVER_API_PIPELINE_REPLY_H
#define SERVER_API_PIPELINE_REPLY_H

#include "daemon/server/api/pipeline_state.h"

/* Runs on the loop, unless the run has ended. The callee takes over the reply, which is empty if
 * `error` has a status. */
typedef void reply_filled(struct pipeline_run *run, struct rpc_reply reply, const opd_error *error);

/* Sets run->reply, and has the pack write into it. */
opd_status pipeline_reply_new(struct pipeline_run *run, size_t size, struct pack *pack,
                              opd_error *error);

/* Notes a copy from a step's reply to the run's, at most one for each of the pipeline's outputs.
 * False if the tensor lies elsewhere. */
bool pipeline_reply_copy(const struct pipeline_run *run, const opd_tensor *to,
                         const opd_tensor *from);

/* Makes the copies. It may call `filled` before it returns. */
void pipeline_reply_fill(struct pipeline_run *run, reply_filled *filled);

/* For a run that ends. */
void pipeline_reply_drop(struct pipeline_run *run);

#endif

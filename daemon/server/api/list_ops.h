/* The reply to list_ops, merged from what each worker reported.
 *
 * Each plugin appears as the first worker that can use it has it, or else as the first that lists
 * it. Workers that stay away count only if all do. Only an admin sees paths. */
#ifndef SERVER_API_LIST_OPS_H
#define SERVER_API_LIST_OPS_H

#include "daemon/server/api/api_state.h"

/* Answers the call. A worker must have reported. */
void list_ops_answer(struct api *api, struct rpc_call *call);

#endif

/* Answers a request for a pipeline with requests for its members, which are scheduled and batched
 * as any others are. */
#ifndef SERVER_API_PIPELINE_RUN_H
#define SERVER_API_PIPELINE_RUN_H

#include "daemon/server/api/api_state.h"

/* Takes over an open call for a model, a pipeline or an operator. */
void run_submit(struct api *api, struct rpc_call *call);

#endif

/* What each method does. Those that need a worker are admitted to a queue; opd answers the rest. */
#ifndef SERVER_API_METHODS_H
#define SERVER_API_METHODS_H

#include "daemon/server/api/api_state.h"

/* Takes over a call whose message is whole. Its caller gets the address back with the one reply,
 * maybe before this returns. */
void api_submit(struct api *api, struct rpc_call *call, const struct reply_address *address);

/* These take up the calls that wait for workers or models. Their context is the api. */
extern const struct supervisor_events api_supervisor_events;

#endif

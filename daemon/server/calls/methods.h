/* What each method does. Those that need a worker are admitted to a queue; opd answers the rest. */
#ifndef SERVER_CALLS_METHODS_H
#define SERVER_CALLS_METHODS_H

#include "daemon/server/calls/call.h"

/* Takes over a parsed call. */
void methods_serve(struct call *call);

#endif

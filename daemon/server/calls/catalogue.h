/* The reply to list_ops, merged from what each worker reported. */
#ifndef SERVER_CALLS_CATALOGUE_H
#define SERVER_CALLS_CATALOGUE_H

#include "daemon/server/workers/supervisor.h"

/* Writes the whole reply. Each plugin appears as the first worker that can use it has it, or else
 * as the first that lists it. Workers that stay away count only if all do. */
void catalogue_pack(struct supervisor *supervisor, struct pack *pack);

#endif

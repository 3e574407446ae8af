/* The registry as `list_ops` shows it. */
#ifndef WORKER_JOBS_LIST_OPS_H
#define WORKER_JOBS_LIST_OPS_H

#include "daemon/registry/registry.h"
#include "proto/msgpack/pack.h"

/* Writes a whole reply. */
void list_ops_pack(const struct registry *registry, struct pack *pack);

#endif

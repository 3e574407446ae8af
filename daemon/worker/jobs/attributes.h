/* Reads run_op's `attrs` as the types that the operator declares. */
#ifndef WORKER_JOBS_ATTRIBUTES_H
#define WORKER_JOBS_ATTRIBUTES_H

#include "daemon/engine/model/model.h"

/* `attrs` is a map with string keys, or NULL. The attributes live in the model's graph. */
opd_status attributes_unpack(struct model *model, struct node *node, const msgpack_object *attrs,
                             opd_error *error);

#endif

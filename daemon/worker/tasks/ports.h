/* Applies the [input], [output] and [task] sections of a model's settings to its ports. */
#ifndef WORKER_TASKS_PORTS_H
#define WORKER_TASKS_PORTS_H

#include "daemon/engine/model/model.h"

/* A model's `amend`, whose context is the msgpack_object with the load message's settings. */
opd_status ports_apply(struct model *model, void *settings, opd_error *error);

/* For that model once it is loaded. */
void ports_finish(struct model *model);

#endif

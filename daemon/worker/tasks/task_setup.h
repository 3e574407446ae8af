/* Gives a model its task, from its metadata and the shapes of its outputs. Settings override both.
 */
#ifndef WORKER_TASKS_TASK_SETUP_H
#define WORKER_TASKS_TASK_SETUP_H

#include "daemon/engine/model/model.h"

/* Comes after the [input] and [output] sections are applied. `input` is the section of the input
 * that task_find_input() gives, or NULL. Only a [task] section can make it fail: without one, a
 * model whose metadata does not fit it simply has no task. */
opd_status task_setup(struct model *model, const msgpack_object *settings,
                      const msgpack_object *input, opd_error *error);

#endif

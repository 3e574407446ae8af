/* Fits a pipeline to the models that its steps run, its members. */
#ifndef SERVER_MODELS_PIPELINE_INTERFACE_H
#define SERVER_MODELS_PIPELINE_INTERFACE_H

#include "daemon/server/config/settings.h"

/* What a step that crops does with this model: as its `method` says, or as suits the model. */
enum task_type step_method(const struct pipeline_step *step, const struct interface *member);

/* The output that such a step ranks. */
const char *step_ranked_output(const struct pipeline_step *step, const struct interface *member);

/* The preprocessing that its pictures get, or NULL. */
const struct preprocess *step_preprocess(const struct pipeline_step *step,
                                         const struct interface *member);

/* Whether an item of a class_list is an index, and which. */
bool class_index(const char *item, int64_t *index);

/* Checks the pipeline of these settings against its members, which are by step, and gives its own
 * interface. That lives in `zone`, and does not point into theirs. */
opd_status pipeline_interface(const struct settings *settings,
                              const struct interface *const *members, msgpack_zone *zone,
                              struct interface *interface, opd_error *error);

#endif

/* Applies the [input] and [output] sections of a model's settings to its ports. */
#ifndef WORKER_PORTS_H
#define WORKER_PORTS_H

#include "daemon/engine/model.h"
#include "proto/preprocess.h"

/* A model's `amend`, whose context is the msgpack_object with the load message's settings. */
opd_status ports_apply(struct model *model, void *settings, opd_error *error);

/* For that model once it is loaded. */
void ports_finish(struct model *model);

/* Completes what the settings left open from the input's dtype and shape, and checks the rest. */
opd_status preprocess_settle(struct preprocess *preprocess, const struct port *port,
                             opd_error *error);

/* Adds the section's operator to the graph behind output `index`, and gives the output its labels.
 */
opd_status postprocess_add(struct model *model, size_t index, const msgpack_object *section,
                           opd_error *error);

/* Fails if the output has labels, and not as many as these classes, which may be PORT_FREE. */
opd_status port_check_labels(const struct port *port, int64_t classes, opd_error *error);

#endif

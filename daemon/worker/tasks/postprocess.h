/* What the settings add behind an output. It becomes a node of the graph, so it is planned, batched
 * and explained like any other, on any device. */
#ifndef WORKER_TASKS_POSTPROCESS_H
#define WORKER_TASKS_POSTPROCESS_H

#include "daemon/engine/model/model.h"

/* Adds the section's operator to the graph behind output `index`, and gives the output its labels.
 */
opd_status postprocess_add(struct model *model, size_t index, const msgpack_object *section,
                           opd_error *error);

/* Gives the output the labels of a section from config.pbtxt, unless it has some. */
opd_status postprocess_add_triton(struct model *model, size_t index, const msgpack_object *section,
                                  opd_error *error);

/* Gives the port the labels of a section, if that has any, from `pool`. */
opd_status port_keep_labels(struct pool *pool, struct port *port, const msgpack_object *section,
                            opd_error *error);

/* Fails if the output has labels, and not as many as these classes, which may be PORT_FREE. */
opd_status port_check_labels(const struct port *port, int64_t classes, opd_error *error);

#endif

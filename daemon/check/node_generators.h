/* Builds samples of one node. */
#ifndef CHECK_NODE_GENERATORS_H
#define CHECK_NODE_GENERATORS_H

#include "daemon/check/sample_builder.h"

/* Its recipe is one of node_specs. */
void build_from_spec(struct sample *sample);

/* For an operator without a spec. Its recipe is its struct declaration. */
void build_pointwise(struct sample *sample);

#endif

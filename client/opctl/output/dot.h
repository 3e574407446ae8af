/* Draws the plan in an explain reply as a Graphviz graph. */
#ifndef OPCTL_OUTPUT_DOT_H
#define OPCTL_OUTPUT_DOT_H

#include "client/opctl/util/json.h"

const char *plan_as_dot(const char *title, const json_t *plan);

#endif

/* The cells that describe a step of a plan or a profile. */
#ifndef OPCTL_OUTPUT_STEPS_H
#define OPCTL_OUTPUT_STEPS_H

#include "client/opctl/util/json.h"

const char *step_operators(const json_t *step); /* "Conv+Relu" */
const char *step_node(const json_t *step);      /* the name of the heaviest */
const char *step_formats(const json_t *step);   /* "contiguous -> channels_last", or just one */

/* These are empty, which drops their column, if all the steps run on the CPU; or if none writes
 * 16-bit floats. */
const char *step_device(const json_t *steps, const json_t *step);
const char *step_dtype(const json_t *steps, const json_t *step); /* of its first output */

/* The first of its "inputs" or "outputs", or NULL. */
const json_t *step_tensor(const json_t *step, const char *side);

#endif

/* Adds activations to a sample, in each of the ways that exporters write them. */
#ifndef CHECK_ACTIVATIONS_H
#define CHECK_ACTIVATIONS_H

#include "daemon/check/sample_builder.h"

/* Relu or Clip. */
struct value *clamp(struct sample *sample, struct value *x);

/* Any activation, in any of its spellings. */
struct value *activation(struct sample *sample, struct value *x);

/* With the operands in either order. */
struct value *commute(struct sample *sample, const char *op, struct value *a, struct value *b);
struct value *with_scalar(struct sample *sample, const char *op, struct value *x, double c);

struct value *hard_sigmoid(struct sample *sample, struct value *x);

#endif

/* What reductions share with ArgMax and ArgMin: outputs that may drop the axes they reduce. */
#ifndef REFERENCE_MATH_REDUCE_H
#define REFERENCE_MATH_REDUCE_H

#include "plugins/reference/core/operator.h"

/* Each takes OPD_BIT of every reduced axis, and obeys the node's "keepdims". */
void reduction_shape(const opd_node *node, uint32_t axes, opd_dtype dtype, opd_value *output);
bool reduction_batch(const opd_node *node, uint32_t axes, const opd_batch *inputs,
                     opd_batch *outputs);

/* Output 0 as it would be with keepdims. */
opd_tensor reduction_output(const opd_call *call, uint32_t axes);

#endif

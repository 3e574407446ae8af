/* Chooses the tensors that are rounded to uint8, given which layers stay in float.
 *
 * A layer's input always is. Between two layers a tensor stays in uint8 through sums, pools and
 * moves, but only if an integer kernel writes it and another will read it. So what goes into a norm
 * or Softmax, a transformer's residual stream and the model's results are never rounded, and nor is
 * anything inside an epilogue. */
#ifndef QUANTIZE_PLACEMENT_H
#define QUANTIZE_PLACEMENT_H

#include "daemon/quantize/network.h"

void place_roundings(struct network *network);

/* Afterwards: whether a node reads this input through a QuantizeLinear and DequantizeLinear, */
bool reads_rounded(const struct network *network, const struct node *node, size_t index);

/* and how those round. */
struct uint8_rounding rounding_of(const struct network *network, const struct value *value);

#endif

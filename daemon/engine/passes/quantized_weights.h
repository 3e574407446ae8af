/* The part of constant folding that keeps weights quantised. */
#ifndef PASSES_QUANTIZED_WEIGHTS_H
#define PASSES_QUANTIZED_WEIGHTS_H

#include "daemon/engine/passes/passes.h"

#define SIGN_BIT 0x80 /* flipping it turns int8 into uint8 that is 128 higher, and back */

/* Folds a DequantizeLinear of 8-bit weights, or a Transpose of its result. The output of any other
 * node is left as it is. */
opd_status fold_quantized_weights(const struct folding *folding, const struct node *node,
                                  opd_error *error);

#endif

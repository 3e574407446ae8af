/* Rounds a calibrated layer's weights to int8, with one scale for each output channel. */
#ifndef QUANTIZE_WEIGHTS_H
#define QUANTIZE_WEIGHTS_H

#include "daemon/quantize/network.h"

/* Sets the layer's integers, scales and bias, or else finds that it must stay in float. */
opd_status weights_round(struct network *network, struct quant_layer *layer, opd_error *error);

#endif

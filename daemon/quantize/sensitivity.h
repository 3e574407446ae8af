/* Finds by trial the layers that cost more accuracy than they gain time. */
#ifndef QUANTIZE_SENSITIVITY_H
#define QUANTIZE_SENSITIVITY_H

#include "daemon/quantize/quantizer.h"

/* Marks them FLOAT_SENSITIVE. Each trial is written to the quantiser's output. */
opd_status keep_sensitive_layers(struct quantizer *quantizer, opd_error *error);

#endif

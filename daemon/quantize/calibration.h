/* Runs the float model on pictures, to learn the range of each tensor that may be rounded. */
#ifndef QUANTIZE_CALIBRATION_H
#define QUANTIZE_CALIBRATION_H

#include "daemon/quantize/quantizer.h"

/* Sets the tensors' histograms and ranges, and the layers' sums and work. */
opd_status calibrate(struct quantizer *quantizer, opd_error *error);

#endif

/* Brings an old file up to opset 13, the first that has a scale for each channel. */
#ifndef QUANTIZE_OPSET_H
#define QUANTIZE_OPSET_H

#include "daemon/quantize/onnx_file.h"

/* A newer file keeps its opset. */
opd_status opset_raise(struct onnx_file *file, opd_error *error);

#endif

/* Writes a calibrated network as a file with QuantizeLinear and DequantizeLinear nodes. */
#ifndef QUANTIZE_QDQ_H
#define QUANTIZE_QDQ_H

#include "daemon/quantize/network.h"

/* Places the roundings for the layers that are now in int8. The file's own graph stays in float. */
opd_status qdq_write(struct network *network, struct onnx_file *file, const char *path,
                     opd_error *error);

#endif

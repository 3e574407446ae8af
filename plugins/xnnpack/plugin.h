/* What the files of this plugin share. */
#ifndef XNNPACK_PLUGIN_H
#define XNNPACK_PLUGIN_H

#include "plugins/common/node.h"

#define F32 OPD_BIT(OPD_FLOAT32)
#define IMAGE_RANKS (OPD_BIT(3) | OPD_BIT(4) | OPD_BIT(5))

/* For opd_estimate. */
#define BYTES_PER_NS 16.0
#define CALL_NS 500.0

extern const opd_table convolution_table;
extern const opd_table gemm_table;
extern const opd_table pointwise_table;
extern const opd_table pool_table;

/* Of a channels-last tensor of rank 3 or more. */
static inline int64_t pixel_pitch(const opd_tensor *tensor)
{
    return tensor->strides[tensor->rank - 1];
}

#endif

/* Runs an XNNPACK operator so that NaN and infinities come out as they are.
 *
 * XNNPACK clamps every result, and even with infinite bounds that may turn NaN into one of them.
 * So an operator makes bare sums, and the bias and the clamp are applied here. */
#ifndef XNNPACK_EPILOGUE_H
#define XNNPACK_EPILOGUE_H

#include "plugins/xnnpack/library.h"

/* Of the workspace, before the operator's own part. */
size_t epilogue_workspace_bytes(const struct layer *layer);

/* For an operator that has the layer's shape. `bias` is followed by room for a vec4. */
opd_status epilogue_run(struct xnn_operator *op, const struct layer *layer, const float *bias,
                        const opd_call *call, opd_error *error);

#endif

/* Describes the axes that a normalisation reduces, as three sizes. */
#ifndef SIMD_NORM_REDUCE_DIMS_H
#define SIMD_NORM_REDUCE_DIMS_H

#include "plugins/simd/core/parallel_for.h"

/* A tensor seen as [outer, length, inner] in memory, where `length` spans the axes that a kernel
 * reduces. It is made of rows if `inner` is 1. */
struct reduce_dims {
    int64_t outer;
    int64_t length;
    int64_t inner;
};

/* For input 0, which is not empty. False if the axes lie apart, or if there may be gaps anywhere
 * but after each row. */
static inline bool reduce_dims_read(struct reduce_dims *dims, const opd_call *call, uint32_t axes)
{
    const opd_value *input = call->region->inputs[0];
    bool apart = false;

    *dims = (struct reduce_dims){1, 1, 1};
    for (int place = 0; place < input->rank; place++) {
        int axis = call_axis_at(call, place);
        int64_t size = input->shape[axis];

        if (axes & OPD_BIT(axis)) {
            apart |= size > 1 && dims->inner > 1;
            dims->length *= size;
        } else {
            *(dims->length > 1 ? &dims->inner : &dims->outer) *= size;
        }
    }
    if (call->signature->inputs[0].density == OPD_DENSE) {
        return !apart;
    }
    return !apart && dims->inner == 1 && input->rank > 0 &&
           dims->length == input->shape[call_axis_at(call, input->rank - 1)];
}

/* From one index of `outer` to the next, in input 0 or a tensor of its shape and layout. */
static inline int64_t reduce_dims_pitch(const struct reduce_dims *dims, const opd_call *call,
                                        const opd_tensor *tensor)
{
    bool dense = call->signature->inputs[0].density == OPD_DENSE || tensor->rank < 2;

    return dense ? dims->length * dims->inner
                 : tensor->strides[call_axis_at(call, tensor->rank - 2)];
}

/* For a kernel that uses reduce_dims, whose other inputs are dense. */
/* clang-format off */
#define REDUCE_SIGNATURES \
    {INPUTS(ROWS_WITH(OPD_OPERAND_IN_PLACE), DENSE), OUTPUTS(ROWS)}, \
    {INPUTS(DENSE_WITH(OPD_OPERAND_IN_PLACE), DENSE), OUTPUTS(DENSE)}
#define CHANNEL_REDUCE_SIGNATURE {INPUTS(PIXELS_WITH(OPD_OPERAND_IN_PLACE), DENSE), OUTPUTS(PIXELS)}
/* clang-format on */

#endif

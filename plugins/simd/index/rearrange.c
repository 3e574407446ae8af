/* Tile, DepthToSpace and SpaceToDepth. Each is a copy once its axes are split, and so goes straight
 * from any layout to any other. */
#include "plugins/common/shuffle.h"
#include "plugins/simd/index/indexed_copy.h"

static opd_status supports_tile(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *input = call->node->inputs[0];
    int loops = 0;

    for (int axis = 0; axis < input->rank; axis++) {
        loops +=
            (input->shape[axis] > 1) + (call->node->outputs[0]->shape[axis] > input->shape[axis]);
    }
    if (loops > OPD_MAX_RANK) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it repeats too many long axes");
    }
    return indexed_copy_supports(call, estimate, error);
}

static opd_status bind_tile(opd_call *call, opd_error *error)
{
    const opd_tensor *input = call->inputs[0];
    const opd_tensor *output = call->outputs[0];
    struct indexed_copy copy = {0};

    for (int axis = 0; axis < input->rank; axis++) {
        int64_t size = input->shape[axis];
        int64_t stride = output->strides[axis];

        loops_add(&copy.loops, (struct loop){size, {stride, input->strides[axis]}});
        loops_add(&copy.loops, (struct loop){output->shape[axis] / size, {stride * size}});
    }
    return indexed_copy_bind(call, &copy, error);
}

static opd_status bind_blocks(opd_call *call, opd_error *error)
{
    bool to_space = node_is(call->node, "DepthToSpace");
    opd_tensor sides[] = {*call->outputs[0], *call->inputs[0]};
    struct indexed_copy copy = {0};

    block_views(call->node, &sides[to_space], &sides[!to_space]);
    for (int axis = 0; axis < sides[0].rank; axis++) {
        loops_add(&copy.loops, (struct loop){sides[0].shape[axis],
                                             {sides[0].strides[axis], sides[1].strides[axis]}});
    }
    return indexed_copy_bind(call, &copy, error);
}

static const opd_signature signatures[] = {{INPUTS(ANY_VIEW), OUTPUTS(ANY_VIEW)}};

/* clang-format off */
#define REARRANGE(op, check, how) \
    {PARALLEL_KERNEL("indexed_copy", op), SIGNATURES(signatures), .supports = (check), \
     .bind = (how), .run = indexed_copy_run}
/* clang-format on */

static const opd_kernel kernels[] = {
    REARRANGE("Tile", supports_tile, bind_tile),
    REARRANGE("DepthToSpace", indexed_copy_supports, bind_blocks),
    REARRANGE("SpaceToDepth", indexed_copy_supports, bind_blocks),
};

DEFINE_TABLE(rearrange, kernels);

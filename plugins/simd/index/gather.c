/* Gather, GatherElements and GatherND, on any dtype and strides. */
#include "plugins/common/arguments.h"
#include "plugins/simd/index/indexed_copy.h"

static opd_status bind_gather(opd_call *call, opd_error *error)
{
    const opd_tensor *data = call->inputs[0];
    const opd_tensor *indices = call->inputs[1];
    const opd_tensor *output = call->outputs[0];
    int along = node_axis(call->node, 0);
    struct indexed_copy copy = {.first_axis = along, .tuple = 1};

    for (int axis = 0; axis < output->rank; axis++) {
        struct loop loop = {output->shape[axis], {output->strides[axis]}};

        if (axis < along) {
            loop.strides[INDEXED_SIDE] = data->strides[axis];
        } else if (axis < along + indices->rank) {
            loop.strides[INDICES] = indices->strides[axis - along];
        } else {
            loop.strides[INDEXED_SIDE] = data->strides[axis + 1 - indices->rank];
        }
        loops_add(&copy.loops, loop);
    }
    return indexed_copy_bind(call, &copy, error);
}

static opd_status bind_elements(opd_call *call, opd_error *error)
{
    struct indexed_copy copy = {.first_axis = node_axis(call->node, 0)};

    indexed_copy_by_elements(&copy, call->outputs[0], call->inputs[0], call->inputs[1]);
    return indexed_copy_bind(call, &copy, error);
}

static opd_status bind_tuples(opd_call *call, opd_error *error)
{
    struct indexed_copy copy = {.first_axis = (int)node_int(call->node, "batch_dims", 0)};

    indexed_copy_by_tuples(&copy, call->outputs[0], call->inputs[0], call->inputs[1]);
    return indexed_copy_bind(call, &copy, error);
}

static const opd_signature signatures[] = {{INPUTS(ANY_VIEW, INDEX_VIEW), OUTPUTS(ANY_VIEW)}};

/* clang-format off */
#define GATHER(op, how) \
    {PARALLEL_KERNEL("indexed_copy", op), SIGNATURES(signatures), \
     .supports = indexed_copy_supports, .bind = (how), .run = indexed_copy_run}
/* clang-format on */

static const opd_kernel kernels[] = {
    GATHER("Gather", bind_gather),
    GATHER("GatherElements", bind_elements),
    GATHER("GatherND", bind_tuples),
};

DEFINE_TABLE(gather, kernels);

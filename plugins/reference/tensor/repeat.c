/* Expand and Tile. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"
#include "plugins/reference/core/scalar.h"

static opd_status infer_expand(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    opd_value target = {0};

    TRY(read_shape(node, "shape", 1, &target, error));
    TRY(check_sizes("shape", &target, error));
    value_set_like(outputs[0], node->inputs[0]);
    return value_broadcast(outputs[0], target.rank, target.shape, error);
}

static bool view_expand(const opd_node *node, size_t index, const int64_t *input_strides,
                        int64_t *strides, int64_t *offset)
{
    const opd_value *input = node->inputs[0];
    const opd_value *output = node->outputs[index];

    for (int axis = 0; axis < output->rank; axis++) {
        int own = axis - (output->rank - input->rank);

        strides[axis] =
            own >= 0 && input->shape[own] == output->shape[axis] ? input_strides[own] : 0;
    }
    *offset = 0;
    return true;
}

static bool batch_expand(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    (void)samples;
    outputs[0] = (opd_batch){0};
    return inputs[0].kind == OPD_BATCH_AXIS && inputs[1].kind != OPD_BATCH_AXIS &&
           batch_join(&outputs[0], inputs[0], node->outputs[0]->rank - node->inputs[0]->rank);
}

static opd_status infer_tile(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *input = node->inputs[0];
    opd_value repeats = {0};

    TRY(read_shape(node, "repeats", 1, &repeats, error));
    TRY(check_sizes("repeats", &repeats, error));
    if (repeats.rank != input->rank) {
        return INVALID(error, "repeats has %d entries; expected %d, one for each axis",
                       repeats.rank, input->rank);
    }
    value_set_like(outputs[0], input);
    for (int axis = 0; axis < input->rank; axis++) {
        outputs[0]->shape[axis] = saturating_multiply(input->shape[axis], repeats.shape[axis]);
    }
    return OPD_OK;
}

static bool batch_tile(const opd_node *node, int64_t samples, const opd_batch *inputs,
                       opd_batch *outputs)
{
    (void)samples;
    return batch_along(node, 0, inputs, outputs);
}

static opd_status run_tile(const opd_call *call, opd_error *error)
{
    const opd_tensor *input = call->inputs[0];
    const opd_tensor *output = call->outputs[0];
    opd_tensor origins = *output; /* the first element of each tile */
    opd_tensor tile = *output;
    int64_t index[OPD_MAX_RANK] = {0};

    (void)error;
    for (int axis = 0; axis < output->rank; axis++) {
        origins.shape[axis] /= input->shape[axis];
        origins.strides[axis] *= input->shape[axis];
        tile.shape[axis] = input->shape[axis];
    }
    do {
        tile.data = tensor_at(&origins, tensor_offset(&origins, index));
        tensor_copy(call->host, &tile, input);
    } while (index_next(origins.rank, origins.shape, index));
    return OPD_OK;
}

static const opd_operator operators[] = {
    {OPERATOR("Expand", 8, 0), ARITY(2, 2, 1, 1), .value_inputs = OPD_BIT(1), .infer = infer_expand,
     .batch = batch_expand, .view = view_expand},
    {OPERATOR("Tile", 6, 0), ARITY(2, 2, 1, 1), .value_inputs = OPD_BIT(1), .infer = infer_tile,
     .batch = batch_tile},
};

static const opd_kernel kernels[] = {
    {KERNEL("Tile", strided_any), THREADED, .supports = supports_any, .run = run_tile},
};

const opd_table repeat_table = TABLE(operators, kernels);

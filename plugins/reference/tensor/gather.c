/* Reading elements by index. */
#include "plugins/reference/tensor/index.h"

static opd_status infer_gather(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *data = node->inputs[0];
    const opd_value *indices = node->inputs[1];
    opd_value *output = outputs[0];
    int along = 0;

    TRY(check_dtype(node, 1, INDEX_DTYPES, error));
    TRY(check_axis(node, 0, &along, error));
    TRY(check_output_rank((size_t)(data->rank - 1 + indices->rank), error));
    value_set(output, data->dtype, along, data->shape);
    for (int axis = 0; axis < indices->rank; axis++) {
        output->shape[output->rank++] = indices->shape[axis];
    }
    for (int axis = along + 1; axis < data->rank; axis++) {
        output->shape[output->rank++] = data->shape[axis];
    }
    if (indices->data) {
        opd_tensor known =
            tensor_contiguous((void *)indices->data, indices->dtype, indices->rank, indices->shape);

        return check_indices(&known, along, data->shape[along], error);
    }
    return OPD_OK;
}

static bool view_gather(const opd_node *node, size_t index, const int64_t *input_strides,
                        int64_t *strides, int64_t *offset)
{
    const opd_value *indices = node->inputs[1];
    int along = node_axis(node, 0);

    if (!indices->data || value_count(indices) != 1) {
        return false;
    }
    int64_t chosen = element_get_int(indices->dtype, indices->data, 0);

    chosen += chosen < 0 ? node->inputs[0]->shape[along] : 0;
    for (int axis = 0; axis < node->outputs[index]->rank; axis++) {
        int own = axis < along + indices->rank ? along : axis + 1 - indices->rank;

        strides[axis] = input_strides[axis < along ? axis : own];
    }
    *offset = value_count(node->outputs[index]) ? chosen * input_strides[along] : 0;
    return true;
}

static bool batch_gather(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    int along = node_axis(node, 0);

    (void)samples;
    if (inputs[0].kind == OPD_BATCH_NONE) {
        outputs[0] = batch_at(along + inputs[1].axis, inputs[1].inner);
        return inputs[1].kind == OPD_BATCH_AXIS;
    }
    if (!batch_along(node, OPD_BIT(along), inputs, outputs)) {
        return false;
    }
    outputs[0].axis += inputs[0].axis > along ? node->inputs[1]->rank - 1 : 0;
    return true;
}

/* The axis of the data along which indices choose. */
struct choice {
    int64_t size;
    int64_t stride;
};

/* The rows are the output, the data at index 0 of the chosen axis, and the indices. */
static void gather_rows(void *context, const struct row *rows)
{
    const struct choice *choice = context;
    int64_t size = (int64_t)opd_dtype_size(rows->dtype);
    int64_t indices[ROW_MAX];
    struct row chosen = rows[2];
    struct row to = rows[0];
    struct row from = rows[1];

    /* Where one index holds for the whole row, the row is copied at once. */
    chosen.length = chosen.stride == 0 ? 1 : rows->length;
    to.length = from.length = chosen.stride == 0 ? rows->length : 1;
    row_load_ints(&chosen, indices);
    for (int64_t i = 0; i < chosen.length; i++) {
        int64_t index = indices[i] < 0 ? indices[i] + choice->size : indices[i];

        to.data = (char *)rows[0].data + i * to.stride * size;
        from.data = (char *)rows[1].data + (i * from.stride + index * choice->stride) * size;
        row_copy(&to, &from);
    }
}

/* `base` and `indices` are the inputs, lined up with the output's axes. */
static opd_status gather(const opd_call *call, const opd_tensor *base, const opd_tensor *indices,
                         opd_error *error)
{
    int along = node_axis(call->node, 0);
    struct choice choice = {call->inputs[0]->shape[along], call->inputs[0]->strides[along]};

    TRY(check_indices(indices, along, choice.size, error));
    for_each_row(call->host, (const opd_tensor *[]){call->outputs[0], base, indices}, 3,
                 gather_rows, &choice);
    return OPD_OK;
}

static opd_status run_gather(const opd_call *call, opd_error *error)
{
    const opd_tensor *data = call->inputs[0];
    int along = node_axis(call->node, 0);
    opd_tensor indices = *call->inputs[1];
    opd_tensor base = *data;

    base.rank = along;
    for (int axis = 0; axis < indices.rank; axis++) {
        base.shape[base.rank++] = 1;
    }
    for (int axis = along + 1; axis < data->rank; axis++) {
        base.shape[base.rank] = data->shape[axis];
        base.strides[base.rank++] = data->strides[axis];
        indices.shape[indices.rank++] = 1;
    }
    return gather(call, &base, &indices, error);
}

static opd_status infer_elements(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    value_set(outputs[0], node->inputs[0]->dtype, node->inputs[1]->rank, node->inputs[1]->shape);
    return check_element_indices(node, error);
}

static bool batch_elements(const opd_node *node, int64_t samples, const opd_batch *inputs,
                           opd_batch *outputs)
{
    (void)samples;
    if (inputs[1].kind == OPD_BATCH_AXIS && inputs[1].axis == node_axis(node, 0)) {
        outputs[0] = inputs[1];
        return inputs[0].kind == OPD_BATCH_NONE;
    }
    return batch_alike(node, inputs, outputs);
}

static opd_status run_elements(const opd_call *call, opd_error *error)
{
    opd_tensor base = *call->inputs[0];

    base.shape[node_axis(call->node, 0)] = 1;
    return gather(call, &base, call->inputs[1], error);
}

static opd_status infer_tuples(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    return tuples_shape(node, node_int(node, "batch_dims", 0), outputs[0], error);
}

static bool batch_tuples(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    int shared = (int)node_int(node, "batch_dims", 0);
    int last = node->inputs[1]->rank - 1;
    int rest = shared + (int)node->inputs[1]->shape[last];

    (void)samples;
    if (inputs[0].kind == OPD_BATCH_NONE) {
        outputs[0] = inputs[1];
        return inputs[1].kind == OPD_BATCH_AXIS && inputs[1].axis >= shared &&
               inputs[1].axis < last;
    }
    if (inputs[1].kind == OPD_BATCH_NONE) {
        outputs[0] = batch_at(last + inputs[0].axis - rest, inputs[0].inner);
        return inputs[0].kind == OPD_BATCH_AXIS && inputs[0].axis >= rest;
    }
    return inputs[0].axis < shared && batch_alike(node, inputs, outputs);
}

static opd_status run_tuples(const opd_call *call, opd_error *error)
{
    const opd_tensor *data = call->inputs[0];
    const opd_tensor *indices = call->inputs[1];
    const opd_tensor *output = call->outputs[0];
    int shared = (int)node_int(call->node, "batch_dims", 0);
    int last = indices->rank - 1;
    opd_tensor from = tensor_from_axis(data, shared + (int)indices->shape[last]);
    opd_tensor to = tensor_from_axis(output, last);
    int64_t index[OPD_MAX_RANK] = {0};

    TRY(check_tuples(indices, data, shared, error));
    do {
        int64_t offset = tuple_offset(indices, tensor_offset(indices, index), data, shared);

        for (int axis = 0; axis < shared; axis++) {
            offset += index[axis] * data->strides[axis];
        }
        from.data = tensor_at(data, offset);
        to.data = tensor_at(output, tensor_offset(output, index));
        tensor_copy(call->host, &to, &from);
    } while (index_next(last, indices->shape, index));
    return OPD_OK;
}

static const opd_operator operators[] = {
    {OPERATOR("Gather", 1, 0), ARITY(2, 2, 1, 1), ATTRIBUTES(INT("axis")), .infer = infer_gather,
     .batch = batch_gather, .view = view_gather},
    {OPERATOR("GatherElements", 11, 0), ARITY(2, 2, 1, 1), ATTRIBUTES(INT("axis")),
     .infer = infer_elements, .batch = batch_elements},
    {OPERATOR("GatherND", 11, 11), ARITY(2, 2, 1, 1), .infer = infer_tuples, .batch = batch_tuples},
    {OPERATOR("GatherND", 12, 0), ARITY(2, 2, 1, 1), ATTRIBUTES(INT("batch_dims")),
     .infer = infer_tuples, .batch = batch_tuples},
};

static const opd_kernel kernels[] = {
    {KERNEL("Gather", strided_any), THREADED, .supports = supports_any, .run = run_gather},
    {KERNEL("GatherElements", strided_any), THREADED, .supports = supports_any,
     .run = run_elements},
    {KERNEL("GatherND", strided_any), .supports = supports_any, .run = run_tuples},
};

const opd_table gather_table = TABLE(operators, kernels);

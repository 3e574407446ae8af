#include "plugins/reference/tensor/index.h"

#include "plugins/reference/core/scalar.h"

struct extremes {
    int64_t least;
    int64_t most;
};

static void note_extremes(void *context, const struct row *rows)
{
    struct extremes *extremes = context;
    int64_t values[ROW_MAX];

    row_load_ints(rows, values);
    for (int64_t i = 0; i < rows->length; i++) {
        extremes->least = int_minimum(extremes->least, values[i]);
        extremes->most = int_maximum(extremes->most, values[i]);
    }
}

opd_status check_indices(const opd_tensor *indices, int axis, int64_t size, opd_error *error)
{
    struct extremes extremes = {INT64_MAX, INT64_MIN};

    for_each_row(NULL, &indices, 1, note_extremes, &extremes);
    return check_index_range(extremes.least, extremes.most, axis, size, error);
}

opd_status check_tuples(const opd_tensor *indices, const opd_tensor *data, int first,
                        opd_error *error)
{
    int last = indices->rank - 1;
    opd_tensor column = *indices;

    column.rank = last;
    for (int i = 0; i < indices->shape[last] && tensor_count(indices) > 0; i++) {
        column.data = tensor_at(indices, i * indices->strides[last]);
        TRY(check_indices(&column, first + i, data->shape[first + i], error));
    }
    return OPD_OK;
}

int64_t tuple_offset(const opd_tensor *indices, int64_t offset, const opd_tensor *data, int first)
{
    int last = indices->rank - 1;
    int64_t result = 0;

    for (int i = 0; i < indices->shape[last]; i++) {
        result += data->strides[first + i] *
                  index_get(indices, offset + i * indices->strides[last], data->shape[first + i]);
    }
    return result;
}

opd_tensor tensor_from_axis(const opd_tensor *tensor, int first)
{
    opd_tensor view = {.data = tensor->data, .dtype = tensor->dtype, .rank = tensor->rank - first};

    for (int axis = 0; axis < view.rank; axis++) {
        view.shape[axis] = tensor->shape[first + axis];
        view.strides[axis] = tensor->strides[first + axis];
    }
    return view;
}

opd_status check_element_indices(const opd_node *node, opd_error *error)
{
    const opd_value *data = node->inputs[0];
    const opd_value *indices = node->inputs[1];
    int along = 0;

    TRY(check_dtype(node, 1, INDEX_DTYPES, error));
    TRY(check_axis(node, 0, &along, error));
    TRY(check_rank(node, 1, data->rank, data->rank, error));
    for (int axis = 0; axis < data->rank; axis++) {
        if (axis != along && indices->shape[axis] > data->shape[axis]) {
            return INVALID(error, "indices have shape %s; expected at most %s, but for axis %d",
                           SHAPE_OF(indices), SHAPE_OF(data), along);
        }
    }
    return OPD_OK;
}

opd_status tuples_shape(const opd_node *node, int64_t batch_axes, opd_value *result,
                        opd_error *error)
{
    const opd_value *data = node->inputs[0];
    const opd_value *indices = node->inputs[1];

    TRY(check_dtype(node, 1, INDEX_DTYPES, error));
    TRY(check_rank(node, 0, 1, OPD_MAX_RANK, error));
    TRY(check_rank(node, 1, 1, OPD_MAX_RANK, error));
    if (batch_axes < 0 || batch_axes >= int_minimum(data->rank, indices->rank) ||
        memcmp(data->shape, indices->shape, (size_t)batch_axes * sizeof data->shape[0]) != 0) {
        return INVALID(error,
                       "batch_dims is %" PRId64 "; expected a number of leading axes that %s and "
                       "%s share, below both ranks",
                       batch_axes, SHAPE_OF(data), SHAPE_OF(indices));
    }
    int64_t rest = batch_axes + indices->shape[indices->rank - 1];

    if (rest > data->rank) {
        return INVALID(error, "indices have shape %s; expected a last size of at most %" PRId64,
                       SHAPE_OF(indices), data->rank - batch_axes);
    }
    TRY(check_output_rank((size_t)(indices->rank - 1 + data->rank - rest), error));
    value_set(result, data->dtype, indices->rank - 1, indices->shape);
    while (rest < data->rank) {
        result->shape[result->rank++] = data->shape[rest++];
    }
    return OPD_OK;
}

bool batch_alike(const opd_node *node, const opd_batch *inputs, opd_batch *outputs)
{
    int axis = inputs[0].axis;

    outputs[0] = inputs[0];
    for (size_t i = 0; i < node->input_count; i++) {
        if (inputs[i].kind != OPD_BATCH_AXIS || !batch_join(&outputs[0], inputs[i], 0) ||
            node->inputs[i]->shape[axis] != node->inputs[0]->shape[axis]) {
            return false;
        }
    }
    return true;
}

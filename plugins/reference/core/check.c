/* Checks of untrusted nodes, for infer. */
#include "plugins/reference/core/operator.h"

opd_status check_dtype(const opd_node *node, size_t input, uint32_t dtypes, opd_error *error)
{
    const opd_value *value = node_input(node, input);
    char expected[128] = "";

    if (!value || (dtypes & OPD_BIT(value->dtype))) {
        return OPD_OK;
    }
    for (opd_dtype dtype = OPD_FLOAT32; opd_dtype_size(dtype); dtype++) {
        if (dtypes & OPD_BIT(dtype)) {
            append_choice(expected, sizeof expected, opd_dtype_name(dtype), dtypes >> dtype == 1);
        }
    }
    return INVALID(error, "input %zu is %s; expected %s", input, opd_dtype_name(value->dtype),
                   expected);
}

opd_status check_same_dtype(const opd_node *node, size_t first, size_t last, uint32_t dtypes,
                            opd_error *error)
{
    const opd_value *model = node_input(node, first);

    for (size_t i = first; i <= last && i < node->input_count; i++) {
        const opd_value *value = node->inputs[i];

        if (model && value && value->dtype != model->dtype) {
            return INVALID(error, "input %zu is %s; expected %s, like input %zu", i,
                           opd_dtype_name(value->dtype), opd_dtype_name(model->dtype), first);
        }
        TRY(check_dtype(node, i, dtypes, error));
    }
    return OPD_OK;
}

opd_status check_rank(const opd_node *node, size_t input, int least, int most, opd_error *error)
{
    const opd_value *value = node_input(node, input);

    if (!value || (value->rank >= least && value->rank <= most)) {
        return OPD_OK;
    }
    if (least == most) {
        return INVALID(error, "input %zu has shape %s; expected rank %d", input, SHAPE_OF(value),
                       least);
    }
    return INVALID(error, "input %zu has shape %s; expected rank %d to %d", input, SHAPE_OF(value),
                   least, most);
}

opd_status check_shape(const opd_node *node, size_t input, int rank, const int64_t *shape,
                       opd_error *error)
{
    const opd_value *value = node_input(node, input);

    if (value && (value->rank != rank || memcmp(value->shape, shape, rank * sizeof *shape) != 0)) {
        return INVALID(error, "input %zu has shape %s; expected %s", input, SHAPE_OF(value),
                       SHAPE_TEXT(rank, shape));
    }
    return OPD_OK;
}

opd_status check_broadcasts_to(const opd_node *node, size_t input, int rank, const int64_t *shape,
                               opd_error *error)
{
    const opd_value *value = node_input(node, input);

    for (int back = 1; value && back <= value->rank; back++) {
        int64_t size = value->shape[value->rank - back];

        if (back > rank || (size != 1 && size != shape[rank - back])) {
            return INVALID(error, "input %zu has shape %s; expected one that broadcasts to %s",
                           input, SHAPE_OF(value), SHAPE_TEXT(rank, shape));
        }
    }
    return OPD_OK;
}

opd_status check_scalar(const opd_node *node, size_t input, opd_error *error)
{
    const opd_value *value = node_input(node, input);

    if (value && value_count(value) != 1) {
        return INVALID(error, "input %zu has shape %s; expected a single element", input,
                       SHAPE_OF(value));
    }
    return OPD_OK;
}

opd_status check_axis(const opd_node *node, int64_t fallback, int *axis, opd_error *error)
{
    return axis_normalize(node_int(node, "axis", fallback), node->inputs[0]->rank, axis, error);
}

opd_status dtype_from_onnx(int64_t code, opd_dtype *dtype, opd_error *error)
{
    static const opd_dtype dtypes[] = {
        [1] = OPD_FLOAT32,   [2] = OPD_UINT8,  [3] = OPD_INT8,    [5] = OPD_INT16,
        [6] = OPD_INT32,     [7] = OPD_INT64,  [9] = OPD_BOOL,    [10] = OPD_FLOAT16,
        [11] = OPD_FLOAT64,  [4] = OPD_UINT16, [12] = OPD_UINT32, [13] = OPD_UINT64,
        [16] = OPD_BFLOAT16,
    };

    *dtype = (uint64_t)code < COUNT_OF(dtypes) ? dtypes[code] : OPD_DTYPE_NONE;
    if (*dtype == OPD_DTYPE_NONE) {
        return OPD_FAIL(error, code > 0 ? OPD_UNSUPPORTED : OPD_INVALID_ARGUMENT,
                        "ONNX data type %" PRId64 " has no dtype here; expected bool, an integer "
                        "of 8 to 64 bits or a float of 16 to 64 bits",
                        code);
    }
    return OPD_OK;
}

opd_status check_output_rank(size_t rank, opd_error *error)
{
    if (rank > OPD_MAX_RANK) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the output would have rank %zu; the limit is %d",
                        rank, OPD_MAX_RANK);
    }
    return OPD_OK;
}

opd_status read_shape(const opd_node *node, const char *name, size_t input, opd_value *value,
                      opd_error *error)
{
    struct int_list sizes;

    TRY(node_int_list(node, name, input, &sizes, error));
    TRY(check_output_rank(sizes.count, error));
    value->rank = (int)sizes.count;
    for (size_t i = 0; i < sizes.count; i++) {
        value->shape[i] = int_list_get(&sizes, i);
    }
    return OPD_OK;
}

opd_status check_sizes(const char *name, const opd_value *value, opd_error *error)
{
    for (int axis = 0; axis < value->rank; axis++) {
        if (value->shape[axis] < 0) {
            return INVALID(error, "%s is %s; expected no negative entry", name, SHAPE_OF(value));
        }
    }
    return OPD_OK;
}

void value_set(opd_value *value, opd_dtype dtype, int rank, const int64_t *shape)
{
    value->dtype = dtype;
    value->rank = rank;
    for (int axis = 0; axis < rank; axis++) {
        value->shape[axis] = shape[axis];
    }
}

opd_status value_broadcast(opd_value *value, int rank, const int64_t *shape, opd_error *error)
{
    int wide_rank = rank > value->rank ? rank : value->rank;
    int64_t wide[OPD_MAX_RANK] = {0};

    for (int back = 1; back <= wide_rank; back++) {
        int64_t left = back <= value->rank ? value->shape[value->rank - back] : 1;
        int64_t right = back <= rank ? shape[rank - back] : 1;

        if (left != right && left != 1 && right != 1) {
            return INVALID(error,
                           "shapes %s and %s do not broadcast; counted from the end, their sizes "
                           "must be equal or 1",
                           SHAPE_OF(value), SHAPE_TEXT(rank, shape));
        }
        wide[wide_rank - back] = left == 1 ? right : left;
    }
    value_set(value, value->dtype, wide_rank, wide);
    return OPD_OK;
}

const char *shape_print(struct shape_text *buffer, int rank, const int64_t *shape)
{
    char *text = buffer->text;
    size_t length = 0;

    text[length++] = '[';
    for (int axis = 0; axis < rank; axis++) {
        length += (size_t)snprintf(text + length, sizeof buffer->text - length, "%s%" PRId64,
                                   axis ? "," : "", shape[axis]);
    }
    (void)snprintf(text + length, sizeof buffer->text - length, "]");
    return text;
}

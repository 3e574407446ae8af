#include "plugins/common/arguments.h"

#include <inttypes.h>

opd_status node_int_list(const opd_node *node, const char *name, size_t input,
                         struct int_list *list, opd_error *error)
{
    const opd_attribute *attribute = node_attribute(node, name);
    const opd_value *value = node_input(node, input);

    *list = (struct int_list){.dtype = OPD_INT64};
    if (attribute) {
        *list = (struct int_list){true, attribute->count, OPD_INT64, attribute->ints};
        return OPD_OK;
    }
    if (!value) {
        return OPD_OK;
    }
    if ((value->dtype != OPD_INT64 && value->dtype != OPD_INT32) || value->rank > 1) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "%s is %s of rank %d; expected a vector of int64 or int32", name,
                        opd_dtype_name(value->dtype), value->rank);
    }
    if (!value->data && value_count(value) > 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "%s is not known until the node runs", name);
    }
    *list = (struct int_list){true, (size_t)value_count(value), value->dtype, value->data};
    return OPD_OK;
}

opd_status axis_normalize(int64_t axis, int rank, int *result, opd_error *error)
{
    if (rank == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "axis %" PRId64 " is out of range: a scalar has no axes", axis);
    }
    if (axis < -rank || axis >= rank) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "axis %" PRId64 " is out of range for rank %d; expected %d to %d", axis,
                        rank, -rank, rank - 1);
    }
    *result = (int)(axis < 0 ? axis + rank : axis);
    return OPD_OK;
}

opd_status axes_normalize(const struct int_list *list, int rank, int *axes, uint32_t *mask,
                          opd_error *error)
{
    uint32_t seen = 0;

    for (size_t i = 0; i < list->count; i++) {
        int axis = 0;
        opd_status status = axis_normalize(int_list_get(list, i), rank, &axis, error);

        if (status != OPD_OK) {
            return status;
        }
        if (seen & OPD_BIT(axis)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "axis %d is listed twice; expected each at most once", axis);
        }
        seen |= OPD_BIT(axis);
        if (axes) {
            axes[i] = axis;
        }
    }
    if (mask) {
        *mask = seen;
    }
    return OPD_OK;
}

bool value_scalar(const opd_value *value, double *scalar)
{
    if (!value || !value->data || value_count(value) != 1) {
        return false;
    }
    *scalar = element_get(value->dtype, value->data, 0);
    return true;
}

bool clip_bounds(const opd_node *node, double *minimum, double *maximum)
{
    const opd_value *low = node_input(node, 1);
    const opd_value *high = node_input(node, 2);

    *minimum = node_float(node, "min", -INFINITY);
    *maximum = node_float(node, "max", INFINITY);
    return (!low || value_scalar(low, minimum)) && (!high || value_scalar(high, maximum));
}

opd_status reduce_axes(const opd_node *node, uint32_t *mask, opd_error *error)
{
    int rank = node->inputs[0]->rank;
    struct int_list axes;
    opd_status status = node_int_list(node, "axes", 1, &axes, error);

    *mask = 0;
    if (status != OPD_OK) {
        return status;
    }
    if (axes.count == 0 && !node_int(node, "noop_with_empty_axes", 0)) {
        *mask = OPD_BIT(rank) - 1;
        return OPD_OK;
    }
    return axes_normalize(&axes, rank, NULL, mask, error);
}

opd_status transpose_permutation(const opd_node *node, int *permutation, opd_error *error)
{
    int rank = node->inputs[0]->rank;
    struct int_list list;

    for (int axis = 0; axis < rank; axis++) {
        permutation[axis] = rank - 1 - axis;
    }
    (void)node_int_list(node, "perm", NO_INPUT, &list, NULL);
    if (list.present && list.count != (size_t)rank) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "perm has %zu entries; expected %d, one for each axis", list.count, rank);
    }
    return axes_normalize(&list, rank, permutation, NULL, error);
}

int legacy_broadcast_shift(const opd_node *node)
{
    if (node->opset >= 7 || node->input_count != 2) {
        return 0;
    }
    int rank = node->inputs[0]->rank;
    int spare = rank - node->inputs[1]->rank;

    /* PRelu had no attribute for it: a vector of slopes lay along the channels. */
    if (node_is(node, "PRelu")) {
        return node->inputs[1]->rank == 1 && rank > 2 ? rank - 2 : 0;
    }
    int64_t axis = node_int(node, "axis", spare);

    axis += axis < 0 ? rank : 0;
    return node_int(node, "broadcast", 0) && axis >= 0 && axis <= spare ? spare - (int)axis : 0;
}

void append_choice(char *text, size_t size, const char *choice, bool last)
{
    size_t length = strlen(text);
    const char *separator = last ? " or " : ", ";

    (void)snprintf(text + length, size - length, "%s%s", length ? separator : "", choice);
}

opd_status check_index_range(int64_t least, int64_t most, int axis, int64_t size, opd_error *error)
{
    if (least < -size || most >= size) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "index %" PRId64 " is out of range for axis %d; expected at least %" PRId64
                        " and less than %" PRId64,
                        most >= size ? most : least, axis, -size, size);
    }
    return OPD_OK;
}

opd_status check_choice(const opd_node *node, const char *name, const char *const *choices,
                        int *choice, opd_error *error)
{
    const char *given = node_string(node, name, choices[0]);
    char expected[256] = "";

    for (*choice = 0; choices[*choice]; ++*choice) {
        if (strcmp(given, choices[*choice]) == 0) {
            return OPD_OK;
        }
    }
    for (size_t i = 0; choices[i]; i++) {
        append_choice(expected, sizeof expected, choices[i], !choices[i + 1]);
    }
    *choice = 0;
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s is \"%.64s\"; expected %s", name, given,
                    expected);
}

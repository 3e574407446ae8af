/* An operator's arguments, whether its opset makes them attributes or inputs. `error` may be NULL,
 * and what succeeded in infer cannot fail afterwards. */
#ifndef COMMON_ARGUMENTS_H
#define COMMON_ARGUMENTS_H

#include "plugins/common/element.h"
#include "plugins/common/node.h"

#define NO_INPUT SIZE_MAX

/* Integers that stay where the node keeps them. */
struct int_list {
    bool present;
    size_t count; /* 0 if absent */
    opd_dtype dtype;
    const void *data;
};

static inline int64_t int_list_get(const struct int_list *list, size_t index)
{
    return element_get_int(list->dtype, list->data, (int64_t)index);
}

/* The attribute `name` if the node has it, or else input `input`, which must be an int32 or int64
 * scalar or vector with its data. With neither, the list is absent, which is no error. */
opd_status node_int_list(const opd_node *node, const char *name, size_t input,
                         struct int_list *list, opd_error *error);

/* The place of a string attribute in `choices`, which ends with NULL and starts with the default.
 */
opd_status check_choice(const opd_node *node, const char *name, const char *const *choices,
                        int *choice, opd_error *error);

/* Builds the text "a, b or c" for a message. */
void append_choice(char *text, size_t size, const char *choice, bool last);

/* Checks that `axis` lies in [-rank, rank), and counts it from the front. */
opd_status axis_normalize(int64_t axis, int rank, int *result, opd_error *error);

/* The same for a list without repeats. `axes`, of OPD_MAX_RANK entries, and `mask` may be NULL. */
opd_status axes_normalize(const struct int_list *list, int rank, int *axes, uint32_t *mask,
                          opd_error *error);

/* Checks that the least and the greatest of some indices lie in [-size, size). */
opd_status check_index_range(int64_t least, int64_t most, int axis, int64_t size, opd_error *error);

/* The attribute "axis" of a checked node, counted from the front of input 0. */
static inline int node_axis(const opd_node *node, int64_t fallback)
{
    int64_t axis = node_int(node, "axis", fallback);

    return (int)(axis < 0 ? axis + node->inputs[0]->rank : axis);
}

/* Whether `value`, which may be NULL, has exactly one element and that element is known. */
bool value_scalar(const opd_value *value, double *scalar);

/* Clip's bounds, infinite where absent. False if one is not known until the node runs. */
bool clip_bounds(const opd_node *node, double *minimum, double *maximum);

/* Whether a BatchNormalization takes its statistics from its input. */
static inline bool batch_norm_trains(const opd_node *node)
{
    return node_int(node, "training_mode", 0) != 0 || node->output_count > 1;
}

/* OPD_BIT of each axis that a Reduce node reduces; none if noop_with_empty_axes applies. */
opd_status reduce_axes(const opd_node *node, uint32_t *mask, opd_error *error);

/* Transpose's output axis i is input axis permutation[i]. */
opd_status transpose_permutation(const opd_node *node, int *permutation, opd_error *error);

/* Before opset 7, a binary operator's "axis" can line input 1 up with other axes than the last.
 * Gives the number of size-1 axes that input 1 then gains at its end: 0 for usual broadcasting. */
int legacy_broadcast_shift(const opd_node *node);

#endif

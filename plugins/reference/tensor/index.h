/* What gathering and scattering share. */
#ifndef REFERENCE_TENSOR_INDEX_H
#define REFERENCE_TENSOR_INDEX_H

#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

/* Fails unless every element of `indices` lies in [-size, size). */
opd_status check_indices(const opd_tensor *indices, int axis, int64_t size, opd_error *error);

/* The same for tuples along the last axis, which index `data` from axis `first` on. */
opd_status check_tuples(const opd_tensor *indices, const opd_tensor *data, int first,
                        opd_error *error);

/* A checked index, counted from the front. */
static inline int64_t index_get(const opd_tensor *indices, int64_t offset, int64_t size)
{
    int64_t index = tensor_get_int(indices, offset);

    return index < 0 ? index + size : index;
}

/* The offset in `data` that the checked tuple at `offset` in `indices` names. */
int64_t tuple_offset(const opd_tensor *indices, int64_t offset, const opd_tensor *data, int first);

/* A view of the axes from `first` on. */
opd_tensor tensor_from_axis(const opd_tensor *tensor, int first);

/* For infer: input 1 holds one index along "axis" for each element of a corner of input 0. */
opd_status check_element_indices(const opd_node *node, opd_error *error);

/* For infer: gives `result` the dtype and shape of all that the tuples of input 1 name. */
opd_status tuples_shape(const opd_node *node, int64_t batch_axes, opd_value *result,
                        opd_error *error);

/* Whether all inputs keep their samples alike, on an axis of one size. */
bool batch_alike(const opd_node *node, const opd_batch *inputs, opd_batch *outputs);

#endif

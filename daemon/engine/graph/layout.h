/* Axis orders, and what an operand needs of a tensor's strides. Axes of size 1 never count. */
#ifndef ENGINE_GRAPH_LAYOUT_H
#define ENGINE_GRAPH_LAYOUT_H

#include <opd/plugin.h>

/* Outermost first. Entries past the rank are zero, so equal orders have equal bytes. */
struct order {
    uint8_t axes[OPD_MAX_RANK];
};

struct need {
    struct order order;
    opd_density density;
};

struct order order_contiguous(int rank);

/* Contiguous where the rank does not fit the format. */
struct order order_of_format(opd_format format, int rank);

/* The order of these strides: `fallback` if they follow it, and else sorted by magnitude. */
struct order order_of_strides(int rank, const int64_t *shape, const int64_t *strides,
                              struct order fallback);

/* The order that broadcasting gives a tensor of another rank: the last axes line up. */
struct order order_align(struct order order, int from_rank, int rank);

bool order_equal(struct order a, struct order b);

/* Whether the strides shrink along the order, gaps, signs and broadcast axes aside. A copy to that
 * order then reorders nothing. */
bool order_followed(struct order order, int rank, const int64_t *shape, const int64_t *strides);

void order_strides(struct order order, int rank, const int64_t *shape, int64_t *strides);

/* Gives it the dense strides of that format. */
void tensor_set_format(opd_tensor *tensor, opd_format format);

/* The view of `count` indices of axis 0, if it has one. */
opd_tensor tensor_rows(opd_tensor tensor, int64_t first, int64_t count);

/* `shared` is the order, of rank `shared_rank`, that the call's shared and strided operands get. */
struct need need_of(const opd_operand *operand, int rank, struct order shared, int shared_rank);

bool need_met(struct need need, const opd_value *value, const int64_t *strides);

/* Sets the strides of size-1 axes, in strides that meet the need, to those that kernels expect. */
void need_regular_strides(struct need need, const opd_value *value, int64_t *strides);

#endif

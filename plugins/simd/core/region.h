/* The frame of the kernels that memory bounds. Each cuts its work into items that do not depend on
 * each other or on the number of threads, and gives a task that computes a range of them. */
#ifndef SIMD_SWEEP_H
#define SIMD_SWEEP_H

#include "plugins/simd/conv.h"

/* `thread` is below sweep.threads, to select a part of the workspace. */
typedef void sweep_task(const opd_call *call, int64_t first, int64_t end, int64_t thread);

/* The first member of a binding. */
struct sweep {
    sweep_task *task;
    int64_t items;
    int64_t threads;
};

#define SWEEP_KERNEL(kernel_name, op_name)                                                         \
    PACKING_KERNEL, .name = (kernel_name), .op = (op_name), .flags = OPD_KERNEL_THREADED

#define DENSE_WITH(with) ELEMENTS(.flags = (with))
#define DENSE DENSE_WITH(0)
#define DENSE_PIXELS ELEMENTS(.layout = OPD_LAYOUT_CHANNELS_LAST)
#define ROWS_WITH(with) ELEMENTS(.density = OPD_PITCHED, .flags = (with))
#define ROWS ROWS_WITH(0)
#define ANY_VIEW                                                                                   \
    {                                                                                              \
        .dtypes = OPD_ALL_DTYPES, .density = OPD_STRIDED                                           \
    }

/* For a call that reads and writes each of its operands once, and does `operations` on single
 * floats, of which a vector instruction does LANES. */
#define sweep_estimate BASE(sweep_estimate)
opd_status sweep_estimate(const opd_call *call, double operations, opd_estimate *estimate);

/* For bind. It takes the number of threads from the kernel's estimate. */
#define sweep_new BASE(sweep_new)
struct sweep sweep_new(const opd_call *call, int64_t items, sweep_task *task);

/* Sets call->binding to `size` bytes from `binding`, followed by room for `extra` more. */
#define sweep_bind BASE(sweep_bind)
opd_status sweep_bind(opd_call *call, const void *binding, size_t size, size_t extra,
                      opd_error *error);

#define sweep_over BASE(sweep_over)
void sweep_over(const opd_call *call, const struct sweep *sweep);

/* An opd_kernel.run for a binding with just one sweep. */
#define sweep_run BASE(sweep_run)
opd_status sweep_run(const opd_call *call, opd_error *error);

/* Offers `head`, and `head` with the activation that follows it, which tail_read() then finds. */
#define offer_with_activation BASE(offer_with_activation)
void offer_with_activation(opd_offer *offer, const opd_region *head);

/* An opd_kernel.claim that does so for one node. */
#define claim_with_activation BASE(claim_with_activation)
void claim_with_activation(const opd_kernel *kernel, const opd_node *node, opd_offer *offer);

/* Where the region's result goes on to `op`, Mul or Add, with an operand that lies along `axes`:
 * appends that node to `nodes`, which the region points to, and returns the operand. Else NULL. */
#define region_extend BASE(region_extend)
const opd_value *region_extend(opd_region *region, const opd_node **nodes, const char *op,
                               uint32_t axes);

static inline struct activation region_activation(const opd_region *region)
{
    return epilogue_read(region).activation;
}

static inline const opd_value *region_output(const opd_region *region)
{
    return region->nodes[region->node_count - 1]->outputs[0];
}

static inline bool call_is_channels_last(const opd_call *call)
{
    return call->signature->inputs[0].layout == OPD_LAYOUT_CHANNELS_LAST &&
           call->region->inputs[0]->rank > 2;
}

/* The axis that is at `place` in input 0's memory, counted from the outermost. */
static inline int call_axis_at(const opd_call *call, int place)
{
    int last = call->region->inputs[0]->rank - 1;

    if (!call_is_channels_last(call) || place == 0) {
        return place;
    }
    return place == last ? 1 : place + 1;
}

/* From one run of channels to the next, in a channels-last tensor of rank 2 or more. */
static inline int64_t channel_pitch(const opd_tensor *tensor)
{
    return tensor->rank > 2 ? pixel_pitch(tensor) : tensor->strides[0];
}

/* Whether `value`, broadcast against `x`, has one element for each place on just these axes. */
static inline bool lies_along(const opd_value *value, const opd_value *x, uint32_t axes)
{
    bool fits = value->rank <= x->rank;

    for (int axis = 0, own = value->rank - x->rank; fits && axis < x->rank; axis++, own++) {
        fits = (own < 0 ? 1 : value->shape[own]) == (axes & OPD_BIT(axis) ? x->shape[axis] : 1);
    }
    return fits;
}

/* The other operand of a node with two. */
static inline const opd_value *other_input(const opd_node *node, const opd_value *value)
{
    return node->inputs[node->inputs[0] == value];
}

/* Like every reader in these kernels, it may load a whole vector at a tensor's last element. */
INLINE void copy_floats(float *to, const float *from, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        vec_store_up_to(to + i, vec_load(from + i), count - i);
    }
}

#endif

/* Builds and reads the fused regions of kernels that are not convolutions. */
#ifndef SIMD_CORE_REGION_H
#define SIMD_CORE_REGION_H

#include "plugins/simd/ukernels/epilogue.h"

/* Offers `head`, and `head` with the activation that follows it, which post_ops_read() then finds.
 */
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

#endif

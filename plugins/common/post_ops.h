/* Post-ops are what a kernel can do to each result before it stores it:
 *
 *     head [+ bias] [+ residual] [activation]    or    head [+ bias] activation + residual
 *
 * The head is a convolution, a matrix product, or any nodes with at most three inputs. */
#ifndef COMMON_POST_OPS_H
#define COMMON_POST_OPS_H

#include "plugins/common/activation.h"

#define POST_OPS_MAX_HEAD 8 /* nodes */

/* The inputs of the regions that post_ops_offer() makes. Any after the first may be absent. */
enum {
    FUSED_INPUT_X,
    FUSED_INPUT_WEIGHTS,
    FUSED_INPUT_HEAD_BIAS, /* Conv's B, Gemm's C */
    FUSED_INPUT_BIAS,      /* a constant with one element per channel */
    FUSED_INPUT_RESIDUAL,  /* of the output's shape */
    FUSED_INPUTS,
};

/* What a kernel takes: these, and OPD_BIT of each activation_kind. */
enum {
    POST_OPS_BIAS = 1 << 16,
    POST_OPS_RESIDUAL = 1 << 17,      /* before the activation, or without one */
    POST_OPS_RESIDUAL_LAST = 1 << 18, /* after the activation */
    POST_OPS_ALL = POST_OPS_BIAS | POST_OPS_RESIDUAL | POST_OPS_RESIDUAL_LAST | ACTIVATION_ALL,
};

struct post_ops {
    const opd_value *bias; /* NULL when absent */
    const opd_value *residual;
    bool residual_last;
    struct activation activation;
};

/* Offers `head`, and `head` with each longer run of its post-ops. `axis` is that of the channels in
 * its output. The regions' tags are for post_ops_read(). */
void post_ops_offer_region(opd_offer *offer, const opd_region *head, int axis, uint32_t takes);

/* The same for a head of one node, with its own inputs. */
void post_ops_offer(opd_offer *offer, const opd_node *head, int axis, uint32_t takes);

/* What is added to `value` by its only consumer, or NULL. */
const opd_value *post_ops_addend(const opd_value *value);

/* Whether an addend of `result` is a constant with one element for each place on `axis`. */
bool post_ops_is_bias(const opd_value *addend, const opd_value *result, int axis);

/* Describes a region from post_ops_offer(), or a lone node. */
void post_ops_read(struct post_ops *post_ops, const opd_region *region);

/* For prepare, with the post-ops' bias packed: adds it, if there is one, to `channels` sums. */
void post_ops_add_bias(const opd_call *call, int64_t channels, float *sums);

#endif

/* What a kernel can do to each result before it stores it:
 *
 *     head [+ bias] [+ residual] [activation]    or    head [+ bias] activation + residual
 *
 * The head is a convolution, a matrix product, or any nodes with at most three inputs. */
#ifndef COMMON_TAIL_H
#define COMMON_TAIL_H

#include "plugins/common/activation.h"

#define TAIL_MAX_HEAD 8 /* nodes */

/* The inputs of the regions that tail_offer() makes. Any after the first may be absent. */
enum {
    TAIL_INPUT_X,
    TAIL_INPUT_WEIGHTS,
    TAIL_INPUT_HEAD_BIAS, /* Conv's B, Gemm's C */
    TAIL_INPUT_BIAS,      /* a constant with one element per channel */
    TAIL_INPUT_RESIDUAL,  /* of the output's shape */
    TAIL_INPUTS,
};

/* What a kernel takes: these, and OPD_BIT of each activation_kind. */
enum {
    TAIL_BIAS = 1 << 16,
    TAIL_RESIDUAL = 1 << 17,      /* before the activation, or without one */
    TAIL_RESIDUAL_LAST = 1 << 18, /* after the activation */
    TAIL_ALL = TAIL_BIAS | TAIL_RESIDUAL | TAIL_RESIDUAL_LAST | ACTIVATION_ALL,
};

struct tail {
    const opd_value *bias; /* NULL when absent */
    const opd_value *residual;
    bool residual_last;
    struct activation activation;
};

/* Offers `head`, and `head` with each longer piece of its tail. `axis` is that of the channels in
 * its output. The regions' tags are for tail_read(). */
void tail_offer_region(opd_offer *offer, const opd_region *head, int axis, uint32_t takes);

/* The same for a head of one node, with its own inputs. */
void tail_offer(opd_offer *offer, const opd_node *head, int axis, uint32_t takes);

/* Describes a region from tail_offer(), or a lone node. */
void tail_read(struct tail *tail, const opd_region *region);

/* For prepare, with the tail's bias packed: adds it, if there is one, to `channels` sums. */
void tail_add_bias(const opd_call *call, int64_t channels, float *sums);

#endif

/* Recognises activations: as one node, on floats of up to 32 bits, or spelled out in float32. */
#ifndef COMMON_ACTIVATION_H
#define COMMON_ACTIVATION_H

#include <opd/plugin.h>

#define ACTIVATION_MAX_NODES 12

enum activation_kind {
    ACTIVATION_NONE,
    ACTIVATION_CLAMP,      /* Relu and Clip: to [low, high], with low <= high */
    ACTIVATION_LEAKY_RELU, /* alpha * x below 0 */
    ACTIVATION_SIGMOID,
    ACTIVATION_TANH,
    ACTIVATION_HARD_SIGMOID, /* alpha * x + beta, clamped to [0, 1] */
    ACTIVATION_HARD_SWISH,   /* x times that; alpha and beta are set here too */
    ACTIVATION_SILU,
    ACTIVATION_GELU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_KINDS,
};

/* Sets of kinds are made of OPD_BIT(kind). */
#define ACTIVATION_ALL (OPD_BIT(ACTIVATION_KINDS) - 1)

struct activation {
    enum activation_kind kind;
    float low; /* infinite where nothing is clamped, so also for every other kind */
    float high;
    float alpha;
    float beta;
};

/* Of kind ACTIVATION_NONE. */
struct activation activation_none(void);

/* Reads a node that is an activation of its input 0 all by itself. Clip's bounds must be constants.
 * `node` may be NULL. */
bool activation_read(struct activation *activation, const opd_node *node);

/* Finds several nodes that together are SiLU, HardSwish or either GELU of `x`, with the factors in
 * any order. Lists them, each after those that it needs, and returns how many, or 0. Others may use
 * `x` and the values in between. */
size_t activation_match(struct activation *activation, const opd_value *x,
                        const opd_node *nodes[ACTIVATION_MAX_NODES]);

/* Either kind: the only consumer of `x` if that is an activation, or else activation_match(). */
size_t activation_follow(struct activation *activation, const opd_value *x,
                         const opd_node *nodes[ACTIVATION_MAX_NODES]);

#endif

/* What happens to sums on their way to the output: a residual and an activation. */
#ifndef SIMD_UKERNELS_EPILOGUE_H
#define SIMD_UKERNELS_EPILOGUE_H

#include "plugins/common/post_ops.h"
#include "plugins/simd/isa/element.h"
#include "plugins/simd/ukernels/activation.h"

struct epilogue {
    struct activation activation;
    bool has_residual;
    bool residual_last;
};

/* Rows of an output, and the same rows of the residual. The two may be the same memory. */
struct epilogue_target {
    void *output;
    int64_t pitch;
    const void *residual; /* elements, or NULL */
    int64_t residual_pitch;
    bool narrow; /* the output holds elements, not floats */
};

INLINE bool target_is_narrow(const struct epilogue_target *target)
{
    return BFLOAT16 && target->narrow;
}

static inline struct epilogue epilogue_none(void)
{
    return (struct epilogue){.activation = activation_none()};
}

static inline struct epilogue epilogue_read(const opd_region *region)
{
    struct post_ops post_ops;

    post_ops_read(&post_ops, region);
    return (struct epilogue){post_ops.activation, post_ops.residual != NULL,
                             post_ops.residual_last};
}

/* Whether it is at most a residual and then a clamp, which kernels do in registers. */
static inline bool epilogue_is_simple(const struct epilogue *epilogue)
{
    return epilogue->activation.kind <= ACTIVATION_CLAMP && !epilogue->residual_last;
}

/* Field by field: a copy that is then changed would be read back in wider pieces than it was
 * written in, and such a load waits until all earlier stores have reached the cache. */
INLINE struct epilogue_target target_at(const struct epilogue_target *target, int64_t row,
                                        int64_t column)
{
    const element *residual = target->residual;

    return (struct epilogue_target){
        .output = (char *)target->output + (row * target->pitch + column) * size_as(target->narrow),
        .pitch = target->pitch,
        .residual = residual ? residual + row * target->residual_pitch + column : NULL,
        .residual_pitch = target->residual_pitch,
        .narrow = target->narrow,
    };
}

/* Any epilogue, for sums that wait in L1. It overwrites them. */
#define epilogue_run LEVEL(epilogue_run)
void epilogue_run(const struct epilogue *epilogue, const struct epilogue_target *target,
                  float *sums, int64_t pitch, int64_t rows, int64_t columns);

/* The same for sums that were written to the output, as elements. That is not the residual. */
#define epilogue_run_in_place LEVEL(epilogue_run_in_place)
void epilogue_run_in_place(const struct epilogue *epilogue, const struct epilogue_target *target,
                           int64_t rows, int64_t columns);

/* Nanoseconds per element. */
#define epilogue_cost LEVEL(epilogue_cost)
double epilogue_cost(const struct epilogue *epilogue);

#endif

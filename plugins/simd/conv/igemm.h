/* Convolution as an indirect GEMM, which reads its rows through a table of pointers to pixels. It
 * is cut into blocks that fit the caches, and those are partitioned among the threads. A fully
 * connected layer is a pointwise convolution here. */
#ifndef SIMD_CONV_IGEMM_H
#define SIMD_CONV_IGEMM_H

#include "plugins/simd/conv/conv.h"
#include "plugins/simd/gemm/gemm.h"

/* Rows in a panel. */
static inline int64_t igemm_depth(const struct conv *conv)
{
    return conv->taps / conv->run * panel_rows(conv->run * conv->group_inputs);
}

/* A packing holds, for each group, the bias and then the panels. */
static inline int64_t igemm_group_size(const struct conv *conv)
{
    return panels_size(1 + igemm_depth(conv), conv->group_outputs);
}

/* Has a GEMM fetch as many rows of the output as its own, from after them. An activation stores its
 * rows in a burst, with no arithmetic to hide the misses behind. */
static inline void igemm_fetch_next_output(struct gemm *gemm)
{
    const struct epilogue_target *target = &gemm->target;

    if (!epilogue_is_simple(gemm->epilogue) && target->pitch <= 2 * gemm->columns) {
        gemm->ahead = target_at(target, gemm->rows, 0).output;
        gemm->ahead_count =
            gemm->rows * target->pitch * size_as(target->narrow) / (int64_t)sizeof(float);
    }
}

/* Packs the weights and the bias of a Conv, which may be NULL, into zeroed memory. */
#define igemm_pack LEVEL(igemm_pack)
void igemm_pack(const opd_host *host, const struct conv *conv, const float *weights,
                const float *bias, float *to);

/* For prepare: the same for a region from conv_claim(). */
#define igemm_prepare LEVEL(igemm_prepare)
opd_status igemm_prepare(opd_call *call, const struct conv *conv, opd_error *error);

#define igemm_estimate LEVEL(igemm_estimate)
void igemm_estimate(const struct conv *conv, opd_estimate *estimate);

#define igemm_bind LEVEL(igemm_bind)
opd_status igemm_bind(opd_call *call, const struct conv *conv, opd_error *error);

#define igemm_run LEVEL(igemm_run)
void igemm_run(const opd_call *call, int64_t input_pitch, const struct epilogue_target *target);

#endif

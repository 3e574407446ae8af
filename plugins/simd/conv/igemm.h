/* Cuts a convolution into blocks that fit the caches, and shares their products among the threads.
 * A fully connected layer is a pointwise convolution here. */
#ifndef SIMD_LAYER_H
#define SIMD_LAYER_H

#include "plugins/simd/conv.h"
#include "plugins/simd/product.h"

/* Rows in a panel. */
static inline int64_t layer_depth(const struct conv *conv)
{
    return conv->taps / conv->run * panel_rows(conv->run * conv->group_inputs);
}

/* A packing holds, for each group, the bias and then the panels. */
static inline int64_t layer_group_size(const struct conv *conv)
{
    return panels_size(1 + layer_depth(conv), conv->group_outputs);
}

/* Packs the weights and the bias of a Conv, which may be NULL, into zeroed memory. */
#define layer_pack LEVEL(layer_pack)
void layer_pack(const opd_host *host, const struct conv *conv, const float *weights,
                const float *bias, float *to);

/* For prepare: the same for a region from conv_claim(). */
#define layer_prepare LEVEL(layer_prepare)
opd_status layer_prepare(opd_call *call, const struct conv *conv, opd_error *error);

#define layer_estimate LEVEL(layer_estimate)
void layer_estimate(const struct conv *conv, opd_estimate *estimate);

#define layer_bind LEVEL(layer_bind)
opd_status layer_bind(opd_call *call, const struct conv *conv, opd_error *error);

#define layer_run LEVEL(layer_run)
void layer_run(const opd_call *call, int64_t input_pitch, const struct target *target);

#endif

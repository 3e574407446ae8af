/* What other kernels borrow from the int8 Conv. */
#ifndef SIMD_INT8_CONV_H
#define SIMD_INT8_CONV_H

#include "plugins/simd/conv/conv.h"
#include "plugins/simd/int8/layer.h"

extern const struct int8_layer_kind int8_conv_kind;

/* An opd_kernel.claim for a Conv or ConvTranspose with quantised weights, and with any epilogue. */
void int8_conv_claim(const opd_kernel *kernel, const opd_node *node, opd_offer *offer);

/* Fills a Conv's estimate from the nanoseconds of arithmetic and the bytes of the packing. */
void int8_conv_estimate(const opd_call *call, double arithmetic, int64_t packed,
                        opd_estimate *estimate);

#endif

/* Shuffles of channels, which ONNX spells Reshape, Transpose, Reshape, and of pixels. */
#ifndef COMMON_SHUFFLE_H
#define COMMON_SHUFFLE_H

#include <opd/plugin.h>

#define SHUFFLE_FUSES "Reshape Transpose Reshape"

/* An opd_kernel.claim for Reshape. The region has one input, of the output's shape and of a rank
 * from 2 to OPD_MAX_RANK - 1, and its tag is the number of groups. Channel j of group i, which is
 * channel i * (channels / groups) + j of the input, becomes channel j * groups + i. */
void shuffle_claim(const opd_kernel *kernel, const opd_node *node, opd_offer *offer);

/* Turns the two sides of a DepthToSpace or SpaceToDepth into views of one shape: batch, channel,
 * block's row, row in block, block's column, column in block. */
void block_views(const opd_node *node, opd_tensor *deep, opd_tensor *wide);

#endif

/* Fully connected layers: Gemm, or MatMul with a matrix on the right, as
 *
 *     output[rows][columns] = input[rows][depth] * weights[depth][columns] + bias[columns]
 *
 * The input may also be a dense channels-last tensor that a Flatten or Reshape turns into those
 * rows. Each row then lies in another order, and the weights are reordered to suit. */
#ifndef COMMON_LINEAR_H
#define COMMON_LINEAR_H

#include "plugins/common/post_ops.h"

struct linear {
    int64_t rows; /* all of the input's axes but the last */
    int64_t depth;
    int64_t columns;
    int64_t pixels;  /* per row of a flattened input, else 1. Make it part of the variant. */
    bool transposed; /* the model has weights[columns][depth] */
    float alpha;
    float beta;
};

/* For claim, at a Gemm, MatMul, Flatten or Reshape: offers the layer with its post-ops. The inputs
 * are post_ops.h's; those from the weights to the fused bias are to be packed. A Flatten or Reshape
 * is claimed only where its input is not already in the order of the rows. */
void linear_offer(opd_offer *offer, const opd_node *node, uint32_t takes);

/* For a region from linear_offer(). Refuses transA, a bias that differs between rows, and weights
 * that are no matrix. */
opd_status linear_read(struct linear *linear, const opd_region *region, opd_error *error);

/* For prepare. Writes the `depth` weights of one column, times alpha and in the order of an input
 * row's memory, `stride` floats apart. */
void linear_column(const struct linear *linear, const opd_call *call, int64_t column, float *to,
                   int64_t stride);

/* For prepare. Writes `columns` floats: beta times Gemm's C, plus the fused bias. */
void linear_bias(const struct linear *linear, const opd_call *call, float *to);

/* The distance between the rows of a contiguous, perhaps pitched, tensor. */
static inline int64_t linear_pitch(const opd_tensor *tensor)
{
    return tensor->rank > 1 ? tensor->strides[tensor->rank - 2] : tensor->shape[0];
}

/* The same for the input, which may be a flattened one. */
static inline int64_t linear_input_pitch(const struct linear *linear, const opd_tensor *input)
{
    return linear->pixels > 1 ? linear->depth : linear_pitch(input);
}

#endif

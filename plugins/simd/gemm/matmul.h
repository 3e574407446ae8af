/* The shapes and strides of a batched MatMul, for its kernels of any dtype. */
#ifndef SIMD_GEMM_MATMUL_H
#define SIMD_GEMM_MATMUL_H

#include "plugins/simd/core/kernel.h"

enum {
    LEFT,
    RIGHT,
    RESULT,
    OPERAND_COUNT
};

struct matmul_matrix {
    int64_t batch_strides[OPD_MAX_RANK]; /* 0 where it is broadcast */
    int64_t row_stride;
    int64_t column_stride;
};

struct matmul {
    int batch_rank;
    int64_t batch_shape[OPD_MAX_RANK];
    int64_t batches;
    int64_t rows;
    int64_t depth;
    int64_t columns;

    struct matmul_matrix matrices[OPERAND_COUNT];
    bool transposed; /* input 1 is the left matrix */
    int64_t threads;
    int64_t row_step;
    int64_t column_step;
    int64_t offsets[OPERAND_COUNT]; /* of each one's copy in a thread's part of the workspace */
    int64_t thread_size;
};

static inline void matmul_read_shapes(struct matmul *matmul, const opd_node *node)
{
    const opd_value *left = node->inputs[0];
    const opd_value *right = node->inputs[1];
    const opd_value *result = node->outputs[0];

    *matmul = (struct matmul){
        .batch_rank = result->rank - (left->rank > 1) - (right->rank > 1),
        .rows = left->rank > 1 ? left->shape[left->rank - 2] : 1,
        .depth = left->shape[left->rank - 1],
        .columns = right->rank > 1 ? right->shape[right->rank - 1] : 1,
    };
    memcpy(matmul->batch_shape, result->shape, sizeof result->shape);
    matmul->batches = opd_shape_count(matmul->batch_rank, result->shape);
}

/* A vector operand lacks the axis of the rows or that of the columns, and so does the result. */
static inline struct matmul_matrix matmul_matrix(const opd_tensor *tensor, int batch_rank,
                                                 bool rows, bool columns)
{
    struct matmul_matrix matrix = {.column_stride = 1};
    int axis = tensor->rank;

    if (columns && tensor->shape[--axis] > 1) {
        matrix.column_stride = tensor->strides[axis];
    }
    if (rows) {
        matrix.row_stride = tensor->strides[--axis];
    }
    while (axis-- > 0) {
        matrix.batch_strides[--batch_rank] = tensor->shape[axis] > 1 ? tensor->strides[axis] : 0;
    }
    return matrix;
}

static inline void matmul_read(struct matmul *matmul, const opd_call *call)
{
    bool rows = call->inputs[0]->rank > 1;
    bool columns = call->inputs[1]->rank > 1;

    matmul_read_shapes(matmul, call->node);
    matmul->matrices[LEFT] = matmul_matrix(call->inputs[0], matmul->batch_rank, rows, true);
    matmul->matrices[RIGHT] = matmul_matrix(call->inputs[1], matmul->batch_rank, true, columns);
    matmul->matrices[RESULT] = matmul_matrix(call->outputs[0], matmul->batch_rank, rows, columns);
}

static inline void *matmul_locate(const struct matmul *matmul, int operand,
                                  const opd_tensor *tensor, int64_t batch, int64_t row,
                                  int64_t column)
{
    const struct matmul_matrix *matrix = &matmul->matrices[operand];
    int64_t offset = row * matrix->row_stride + column * matrix->column_stride;

    for (int axis = matmul->batch_rank - 1; axis >= 0; axis--) {
        offset += batch % matmul->batch_shape[axis] * matrix->batch_strides[axis];
        batch /= matmul->batch_shape[axis];
    }
    return (char *)tensor->data + offset * (int64_t)opd_dtype_size(tensor->dtype);
}

static inline int64_t matmul_items(const struct matmul *matmul)
{
    return matmul->batches * divide_up(matmul->rows, matmul->row_step) *
           divide_up(matmul->columns, matmul->column_step);
}

#endif

/* What the kernels of kernels.cu are launched with. Both nvcc and the C compiler read this. */
#ifndef CUDNN_KERNELS_H
#define CUDNN_KERNELS_H

#include "plugins/common/activation.h"

#define BLOCK_THREADS 256
#define WARP_THREADS 32
#define RUN 4       /* elements that one thread loads and stores together */
#define TILE_BITS 4 /* a block of `copy` transposes a square of 1 << TILE_BITS */

/* X(name): kernel_NAME takes one struct NAME_args. */
#define KERNEL_LIST(X) X(map) X(copy) X(pool) X(reduce)

enum {
    OPERAND_Y,
    OPERAND_X,
    OPERAND_B,
    OPERAND_C,
    OPERAND_COUNT,
};

struct gpu_operand {
    char *data; /* NULL where absent */
    opd_dtype dtype;
    uint32_t size; /* of an element */
};

/* Axes that the operands go along together, the fastest first. Strides count elements. */
struct loop_nest {
    int rank;
    uint32_t sizes[OPD_MAX_RANK];
    int64_t strides[OPD_MAX_RANK][OPERAND_COUNT];
};

enum operation {
    OPERATION_NONE,
    OPERATION_ADD,
    OPERATION_MUL,
    OPERATION_SUB,
    OPERATION_DIV,
    OPERATION_POW,
    OPERATION_MAX,
    OPERATION_MIN,
    OPERATION_PRELU,
    OPERATION_NEG,
    OPERATION_ABS,
    OPERATION_SQRT,
    OPERATION_RECIPROCAL,
    OPERATION_EXP,
    OPERATION_LOG,
    OPERATION_ROUND,
    OPERATION_ERF,
};

/* y = activation(operation(x, b) + weight * c), or with c added last. A thread takes one run of
 * the fastest axis, so `nest` counts that axis in runs. */
struct map_args {
    uint32_t threads;
    uint32_t length; /* of the fastest axis */
    uint32_t filled; /* from here to `length`, x reads as zero */
    enum operation operation;
    struct activation activation;
    float weight;
    bool c_last;
    struct gpu_operand operands[OPERAND_COUNT];
    int64_t steps[OPERAND_COUNT]; /* between the elements of a run */
    struct loop_nest nest;
};

/* y = x, bit for bit unless the dtypes differ. `nest` counts its two fastest axes in tiles. */
struct copy_args {
    uint32_t threads;
    uint32_t tile_bits; /* TILE_BITS, or 0 for a tile of one element */
    uint32_t lengths[2];
    int64_t steps[2][2]; /* by axis, then operand */
    struct gpu_operand operands[2];
    struct loop_nest nest;
};

struct pool_axis {
    int input;
    int output;
    int kernel;
    int stride;
    int dilation;
    int pad_begin;
    int pad_end;
};

/* A thread takes a run of channels if those are the fastest axis, or else one element. */
struct pool_args {
    uint32_t threads;
    uint32_t channels;
    bool channels_last;
    bool average;
    bool counts_padding;
    struct pool_axis axes[3];
    struct gpu_operand operands[2];
    int64_t strides[2][5]; /* by operand, then N, C, D, H and W */
};

enum gpu_reduction {
    REDUCTION_SUM,
    REDUCTION_MEAN,
    REDUCTION_MAX,
    REDUCTION_MIN,
    REDUCTION_SOFTMAX,
    REDUCTION_LOG_SOFTMAX,
    REDUCTION_DEVIATION, /* y = (x - mean) / sqrt(variance + epsilon) * b + c */
    REDUCTION_ROOT_MEAN_SQUARE,
};

/* `outer` leads to each row, and `inner` along it. A group of 1, WARP_THREADS or BLOCK_THREADS
 * lanes shares a row. */
struct reduce_args {
    uint32_t threads;
    uint32_t lanes;
    uint32_t length;
    enum gpu_reduction reduction;
    float epsilon;
    struct gpu_operand operands[OPERAND_COUNT];
    struct loop_nest outer;
    struct loop_nest inner;
};

#endif

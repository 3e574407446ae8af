/* Gemm and MatMul of two tensors that are both on the GPU, as in attention. */
#include "plugins/cudnn/gemm.h"
#include "plugins/cudnn/gpu.h"
#include "plugins/cudnn/map.h"

struct binding {
    struct cublas_gemm gemm;
    struct map_args add; /* Gemm's C */
    bool adds;
};

static int64_t batch_of(const opd_value *value)
{
    return value->rank > 2 ? opd_shape_count(value->rank - 2, value->shape) : 1;
}

/* A vector is one row on the left, and one column on the right. */
static opd_status read_product(struct cublas_gemm *gemm, const opd_call *call, opd_error *error)
{
    const opd_node *node = call->node;
    const opd_value *a = node->inputs[0];
    const opd_value *b = node->inputs[1];
    int64_t a_rows = a->rank > 1 ? a->shape[a->rank - 2] : 1;
    int64_t a_width = a->shape[a->rank - 1];
    int64_t b_width = b->rank > 1 ? b->shape[b->rank - 1] : 1;
    bool turn_a = node_int(node, "transA", 0) != 0;
    bool turn_b = node_int(node, "transB", 0) != 0;
    int64_t rows = turn_a ? a_width : a_rows;
    int64_t depth = turn_a ? a_rows : a_width;
    int64_t columns = turn_b ? b->shape[0] : b_width;
    int64_t batch = value_count(node->outputs[0]) / (rows * columns);

    if ((batch_of(a) != 1 && batch_of(a) != batch) || (batch_of(b) != 1 && batch_of(b) != batch)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "an operand repeats along some batch axes only");
    }
    if (batch_of(b) == 1) {
        rows *= batch;
        batch = 1;
    }
    *gemm = (struct cublas_gemm){
        .dtype = library_dtype(call),
        .tf32 = uses_tf32(call),
        .alpha = node_float(node, "alpha", 1),
        .batch = batch,
        .rows = rows,
        .depth = depth,
        .columns = columns,
        .a = {turn_a, a_width, batch_of(a) > 1 ? rows * depth : 0},
        .b = {turn_b, b_width, depth * columns},
        .y = {false, columns, rows * columns},
    };
    return OPD_OK;
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct cublas_gemm gemm;

    TRY(check_library_signature(call, error));
    /* The second pass stands for the weights' layout, so that `linear` wins where it applies. */
    TRY(estimate_traffic(call, 2, estimate, error));
    TRY(read_product(&gemm, call, error));
    estimate_flops(call, 2 * estimate->flops * (double)gemm.depth, estimate);
    return OPD_OK;
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_tensor *y = call->outputs[0];
    float beta = node_float(call->node, "beta", 1);
    struct binding binding = {.adds = call_input(call, 2) && beta != 0};

    TRY(read_product(&binding.gemm, call, error));
    map_init(&binding.add, y, y, NULL, call_input(call, 2));
    binding.add.weight = beta;
    return binding_keep(call, &binding, sizeof binding, error);
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct binding *binding = call->binding;
    void *y = call->outputs[0]->data;

    TRY(gemm_queue(&binding->gemm, call->stream, y, call->inputs[0]->data, call->inputs[1]->data,
                   error));
    return binding->adds
               ? map_queue(&binding->add, call->stream, y, y, NULL, call->inputs[2]->data, error)
               : OPD_OK;
}

#define MATRICES(dtype) HELD_IN(dtype, OPD_LAYOUT_CONTIGUOUS, OPD_DENSE)
#define SIGNATURE(dtype)                                                                           \
    {                                                                                              \
        INPUTS(MATRICES(dtype), MATRICES(dtype), ANY_VIEW(0)), OUTPUTS(MATRICES(dtype))            \
    }

static const opd_signature signatures[] = {
    SIGNATURE(OPD_FLOAT32),
    SIGNATURE(OPD_FLOAT16),
    SIGNATURE(OPD_BFLOAT16),
};

#define MATMUL(operator_name)                                                                      \
    {                                                                                              \
        .size = sizeof(opd_kernel), .name = "matmul", .op = #operator_name,                        \
        SIGNATURES(signatures), .supports = supports, .bind = bind, .unbind = binding_free,        \
        .run = run                                                                                 \
    }

static const opd_kernel kernels[] = {MATMUL(Gemm), MATMUL(MatMul)};

const opd_table matmul_table = {.size = sizeof(opd_table), KERNELS(kernels)};

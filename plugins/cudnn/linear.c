/* Fully connected layers: one GEMM with packed weights, and one pass for the post-ops. */
#include "plugins/common/linear.h"

#include <stdlib.h>

#include "plugins/common/element.h"
#include "plugins/cudnn/gemm.h"
#include "plugins/cudnn/gpu.h"
#include "plugins/cudnn/loop_nest.h"
#include "plugins/cudnn/map.h"

/* The packing is float32 biases, and then weights[columns][depth]. */
struct binding {
    struct cublas_gemm gemm;
    struct map_args post_ops;
    bool has_post_ops;
};

static size_t weights_offset(int64_t columns)
{
    return align_device((size_t)columns * sizeof(float));
}

static void claim(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    (void)kernel;
    linear_offer(offer, node, POST_OPS_ALL);
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_region *region = call->region;
    struct linear linear;

    TRY(check_library_signature(call, error));
    TRY(linear_read(&linear, region, error));
    for (size_t i = FUSED_INPUT_WEIGHTS; i <= FUSED_INPUT_BIAS && i < region->input_count; i++) {
        const opd_value *input = region->inputs[i];

        if (input && (input->dtype != OPD_FLOAT32 || !(input->flags & OPD_VALUE_CONSTANT))) {
            return OPD_FAIL(error, OPD_UNSUPPORTED, "\"%.200s\" is no float32 constant",
                            input->name);
        }
    }
    TRY(estimate_traffic(call, 1, estimate, error));
    estimate_flops(call, 2 * (double)linear.rows * (double)(linear.depth * linear.columns),
                   estimate);
    estimate->variant = (uint64_t)linear.pixels << 8 | library_dtype(call);
    return OPD_OK;
}

static opd_status prepare(opd_call *call, opd_error *error)
{
    opd_dtype dtype = library_dtype(call);
    struct linear linear;

    TRY(linear_read(&linear, call->region, error));

    size_t offset = weights_offset(linear.columns);
    size_t bytes = offset + (size_t)(linear.columns * linear.depth) * opd_dtype_size(dtype);
    void *packed = calloc(1, bytes);
    float *column = malloc((size_t)linear.depth * sizeof *column);
    opd_status status = packed && column ? OPD_OK : NO_MEMORY(error);

    if (!status) {
        linear_bias(&linear, call, packed);
        for (int64_t i = 0; i < linear.columns; i++) {
            linear_column(&linear, call, i, column, 1);
            for (int64_t k = 0; k < linear.depth; k++) {
                element_set(dtype, (char *)packed + offset, i * linear.depth + k, column[k]);
            }
        }
        status = gpu_keep(call->host, packed, bytes, &call->packing, error);
    }
    free(column);
    free(packed);
    return status;
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_tensor *y = call->outputs[0];
    struct linear linear;
    struct post_ops post_ops;

    TRY(linear_read(&linear, call->region, error));
    post_ops_read(&post_ops, call->region);

    opd_tensor bias = tensor_along(NULL, linear.columns, 0, 1);
    struct binding binding = {
        .gemm = {.dtype = y->dtype,
                 .tf32 = uses_tf32(call),
                 .alpha = 1,
                 .batch = 1,
                 .rows = linear.rows,
                 .depth = linear.depth,
                 .columns = linear.columns,
                 .a = {.pitch = linear_input_pitch(&linear, call->inputs[FUSED_INPUT_X])},
                 .b = {.transposed = true, .pitch = linear.depth},
                 .y = {.pitch = linear_pitch(y)}},
        .has_post_ops = call->input_count > FUSED_INPUT_HEAD_BIAS || post_ops.activation.kind,
    };

    if (binding.gemm.a.pitch > INT32_MAX || binding.gemm.y.pitch > INT32_MAX) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "the rows lie 2^31 or more elements apart");
    }
    map_init_post_ops(&binding.post_ops, y, y, &bias, call_input(call, FUSED_INPUT_RESIDUAL),
                      &post_ops);
    return binding_keep(call, &binding, sizeof binding, error);
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct binding *binding = call->binding;
    void *y = call->outputs[0]->data;

    TRY(gemm_queue(&binding->gemm, call->stream, y, call->inputs[FUSED_INPUT_X]->data,
                   (char *)call->packing + weights_offset(binding->gemm.columns), error));
    return binding->has_post_ops ? map_queue(&binding->post_ops, call->stream, y, y, call->packing,
                                             data_of(call_input(call, FUSED_INPUT_RESIDUAL)), error)
                                 : OPD_OK;
}

#define SIGNATURE(dtype, layout, density)                                                          \
    {                                                                                              \
        INPUTS(HELD_IN(dtype, layout, density), PACKED, PACKED, PACKED, ANY_VIEW(0)),              \
            OUTPUTS(HELD_IN(dtype, OPD_LAYOUT_CONTIGUOUS, OPD_PITCHED))                            \
    }

static const opd_signature of_rows[] = {
    SIGNATURE(OPD_FLOAT32, OPD_LAYOUT_CONTIGUOUS, OPD_PITCHED),
    SIGNATURE(OPD_FLOAT16, OPD_LAYOUT_CONTIGUOUS, OPD_PITCHED),
    SIGNATURE(OPD_BFLOAT16, OPD_LAYOUT_CONTIGUOUS, OPD_PITCHED),
};

static const opd_signature of_images[] = {
    SIGNATURE(OPD_FLOAT32, OPD_LAYOUT_CHANNELS_LAST, OPD_DENSE),
    SIGNATURE(OPD_FLOAT16, OPD_LAYOUT_CHANNELS_LAST, OPD_DENSE),
    SIGNATURE(OPD_BFLOAT16, OPD_LAYOUT_CHANNELS_LAST, OPD_DENSE),
};

#define LINEAR(operator_name, product_name, operands)                                              \
    {                                                                                              \
        .size = sizeof(opd_kernel), .name = "linear", .op = #operator_name,                        \
        .fuses = #operator_name product_name " [Add] [activation]", SIGNATURES(operands),          \
        .claim = claim, .supports = supports, .prepare = prepare, .release = gpu_release,          \
        .bind = bind, .unbind = binding_free, .run = run                                           \
    }

static const opd_kernel kernels[] = {
    LINEAR(Gemm, "", of_rows),
    LINEAR(MatMul, "", of_rows),
    LINEAR(Flatten, " Gemm|MatMul", of_images),
    LINEAR(Reshape, " Gemm|MatMul", of_images),
};

const opd_table linear_table = {.size = sizeof(opd_table), KERNELS(kernels)};

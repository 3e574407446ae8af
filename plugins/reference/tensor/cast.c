/* Operators that pass their input on, as it is or in another dtype. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

static opd_status infer_identity(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    (void)error;
    value_set_like(outputs[0], node->inputs[0]);
    return OPD_OK;
}

static opd_status infer_cast(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    value_set_like(outputs[0], node->inputs[0]);
    return dtype_from_onnx(node_int(node, "to", 0), &outputs[0]->dtype, error);
}

static opd_status infer_cast_like(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    (void)error;
    value_set(outputs[0], node->inputs[1]->dtype, node->inputs[0]->rank, node->inputs[0]->shape);
    return OPD_OK;
}

static opd_status infer_bit_cast(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    opd_dtype from = node->inputs[0]->dtype;

    TRY(infer_cast(node, outputs, error));
    if (opd_dtype_size(outputs[0]->dtype) != opd_dtype_size(from)) {
        return INVALID(error, "cannot read %s as %s; expected a dtype of the same size",
                       opd_dtype_name(from), opd_dtype_name(outputs[0]->dtype));
    }
    return OPD_OK;
}

static opd_status check_not_training(double training, double ratio, opd_error *error)
{
    if (training != 0 && ratio != 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "training_mode is true; expected a model exported for inference");
    }
    return OPD_OK;
}

static opd_status infer_dropout(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    double training = 0;
    double ratio = node_input(node, 1) ? 0 : 0.5;

    TRY(check_dtype(node, 0, OPD_FLOAT_DTYPES, error));
    TRY(check_dtype(node, 1, OPD_FLOAT_DTYPES, error));
    TRY(check_dtype(node, 2, OPD_BIT(OPD_BOOL), error));
    TRY(check_scalar(node, 1, error));
    TRY(check_scalar(node, 2, error));
    for (size_t i = 0; i < node->output_count; i++) {
        value_set_like(outputs[i], node->inputs[0]);
    }
    if (node->output_count > 1 && node->opset >= 10) {
        outputs[1]->dtype = OPD_BOOL;
    }
    /* What is not constant is checked by the kernel. */
    (void)value_scalar(node_input(node, 1), &ratio);
    (void)value_scalar(node_input(node, 2), &training);
    return check_not_training(training, ratio, error);
}

static bool batch_first(const opd_node *node, int64_t samples, const opd_batch *inputs,
                        opd_batch *outputs)
{
    (void)samples;
    for (size_t i = 0; i < node->output_count; i++) {
        outputs[i] = inputs[0];
    }
    return inputs[0].kind != OPD_BATCH_SIZED;
}

static bool view_unchanged(const opd_node *node, size_t index, const int64_t *input_strides,
                           int64_t *strides, int64_t *offset)
{
    for (int axis = 0; axis < node->inputs[0]->rank; axis++) {
        strides[axis] = input_strides[axis];
    }
    *offset = 0;
    return index == 0 && node->outputs[0]->dtype == node->inputs[0]->dtype;
}

static bool view_dropout(const opd_node *node, size_t index, const int64_t *input_strides,
                         int64_t *strides, int64_t *offset)
{
    double training = 0;
    bool known = !node_input(node, 2) || value_scalar(node_input(node, 2), &training);

    return known && training == 0 && node->output_count == 1 &&
           view_unchanged(node, index, input_strides, strides, offset);
}

static opd_status run_cast(const opd_call *call, opd_error *error)
{
    (void)error;
    tensor_copy(call->host, call->outputs[0], call->inputs[0]);
    return OPD_OK;
}

static opd_status run_bit_cast(const opd_call *call, opd_error *error)
{
    opd_tensor bits = *call->inputs[0];

    (void)error;
    bits.dtype = call->outputs[0]->dtype;
    tensor_copy(call->host, call->outputs[0], &bits);
    return OPD_OK;
}

static opd_status run_dropout(const opd_call *call, opd_error *error)
{
    const opd_tensor *ratio = call_input(call, 1);
    const opd_tensor *training = call_input(call, 2);

    TRY(check_not_training(training ? tensor_get(training, 0) : 0,
                           ratio ? tensor_get(ratio, 0) : 0.5, error));
    if (call->output_count > 1) {
        tensor_fill(call->host, call->outputs[1], 1);
    }
    return run_cast(call, error);
}

#define PASS(infer_function) .infer = (infer_function), .batch = batch_first, .view = view_unchanged
#define DROPOUT .infer = infer_dropout, .batch = batch_first, .view = view_dropout

/* "saturate" and "round_mode" concern only 8-bit floats. */
static const opd_operator operators[] = {
    {OPERATOR("Identity", 1, 0), ARITY(1, 1, 1, 1), PASS(infer_identity)},
    {OPERATOR("Cast", 6, 18), ARITY(1, 1, 1, 1), ATTRIBUTES(REQUIRED(INT, "to")), PASS(infer_cast)},
    {OPERATOR("Cast", 19, 0), ARITY(1, 1, 1, 1),
     ATTRIBUTES(REQUIRED(INT, "to"), INT("saturate"), STRING("round_mode")), PASS(infer_cast)},
    {OPERATOR("CastLike", 15, 18), ARITY(2, 2, 1, 1), PASS(infer_cast_like)},
    {OPERATOR("CastLike", 19, 0), ARITY(2, 2, 1, 1),
     ATTRIBUTES(INT("saturate"), STRING("round_mode")), PASS(infer_cast_like)},
    {OPERATOR("BitCast", 26, 0), ARITY(1, 1, 1, 1), ATTRIBUTES(REQUIRED(INT, "to")),
     PASS(infer_bit_cast)},
    {OPERATOR("Dropout", 6, 6), ARITY(1, 1, 1, 2), ATTRIBUTES(INT("is_test"), FLOAT("ratio")),
     DROPOUT},
    {OPERATOR("Dropout", 7, 11), ARITY(1, 1, 1, 2), ATTRIBUTES(FLOAT("ratio")), DROPOUT},
    {OPERATOR("Dropout", 12, 0), ARITY(1, 3, 1, 2), ATTRIBUTES(INT("seed")), DROPOUT},
};

static const opd_kernel kernels[] = {
    {KERNEL("Cast", strided_any), THREADED, .supports = supports_any, .run = run_cast},
    {KERNEL("CastLike", strided_any), THREADED, .supports = supports_any, .run = run_cast},
    {KERNEL("BitCast", strided_any), THREADED, .supports = supports_any, .run = run_bit_cast},
    {KERNEL("Dropout", strided_any), THREADED, .supports = supports_any, .run = run_dropout},
};

const opd_table cast_table = TABLE(operators, kernels);

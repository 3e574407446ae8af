/* Activation functions. Each passes NaN on, as PyTorch does. */
#include "plugins/reference/core/pointwise.h"
#include "plugins/reference/core/scalar.h"

static double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

static double gelu(double x, bool approximate)
{
    /* Neither form subtracts nearly equal numbers, as 1 + erf(x) and 1 + tanh(x) would. */
    if (approximate) {
        return x * sigmoid(M_SQRT2 * M_2_SQRTPI * (x + 0.044715 * x * x * x));
    }
    return 0.5 * x * erfc(-x * M_SQRT1_2);
}

static double shrink(double x, double bias, double threshold)
{
    if (x < -threshold) {
        return x + bias;
    }
    return x <= threshold ? 0 : x - bias;
}

static opd_status infer_prelu(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    TRY(pointwise_infer(node, outputs, error));
    if (!value_same_shape(outputs[0], node->inputs[0])) {
        return INVALID(error, "slope has shape %s; expected one that broadcasts to %s",
                       SHAPE_OF(node->inputs[1]), SHAPE_OF(node->inputs[0]));
    }
    return OPD_OK;
}

static opd_status infer_clip(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    TRY(check_same_dtype(node, 0, 2, NUMERIC_DTYPES, error));
    TRY(check_scalar(node, 1, error));
    TRY(check_scalar(node, 2, error));
    value_set_like(outputs[0], node->inputs[0]);
    return OPD_OK;
}

static opd_status run_clip(const opd_call *call, opd_error *error)
{
    double bounds[2];
    union element elements[2];
    opd_tensor scalars[2];
    opd_dtype dtype = dtype_is_float(call->inputs[0]->dtype) ? OPD_FLOAT64 : call->inputs[0]->dtype;
    const opd_tensor *tensors[4] = {call->outputs[0], call->inputs[0]};

    (void)error;
    (void)clip_bounds(call->node, &bounds[0], &bounds[1]);
    for (size_t i = 0; i < 2; i++) {
        const opd_tensor *input = call_input(call, i + 1);

        scalars[i] = tensor_contiguous(&elements[i], dtype, 0, NULL);
        tensor_set(&scalars[i], 0, bounds[i]);
        tensors[i + 2] = input ? input : &scalars[i];
    }
    pointwise_apply(call, tensors, 3, NULL);
    return OPD_OK;
}

static const char *const approximations[] = {"none", "tanh", NULL};
static const opd_attribute_rule alpha[] = {FLOAT("alpha"), {0}};
static const opd_attribute_rule approximate[] = {STRING("approximate"), {0}};

/* clang-format off */
NUMBERS(relu, X < 0 ? 0 : X)
REALS(leaky_relu, X < 0 ? A * X : X)
REALS(prelu, X < 0 ? X * Y : X)
INTEGERS(prelu, X < 0 ? wrapping_multiply(X, Y) : X)
UNSIGNED(prelu, X)
REALS(thresholded_relu, X <= A ? 0 : X)
REALS(clip, real_clamp(X, Y, Z))
INTEGERS(clip, int_clamp(X, Y, Z))
UNSIGNED(clip, X > Z || Y > Z ? Z : X < Y ? Y : X)
REALS(elu, X < 0 ? A * expm1(X) : X)
REALS(celu, X < 0 ? A * expm1(X / A) : X)
REALS(selu, B * (X < 0 ? A * expm1(X) : X))
REALS(sigmoid, sigmoid(X))
REALS(hard_sigmoid, real_clamp(A * X + B, 0, 1))
REALS(hard_swish, X * real_clamp(X / 6 + 0.5, 0, 1))
REALS(swish, X * sigmoid(A * X))
REALS(swiglu, X * sigmoid(A * X) * Y)
REALS(gelu, gelu(X, A != 0))
REALS(geglu, gelu(X, A != 0) * Y)
REALS(softplus, real_log_add(X, 0))
REALS(softsign, X / (1 + fabs(X)))
REALS(mish, X * tanh(real_log_add(X, 0)))
REALS(shrink, shrink(X, A, B))

#define FLOATING OPD_FLOAT_DTYPES
#define ACTIVATIONS(ENTRY) \
    ENTRY("Relu", 6, 1, NULL, NUMERIC_DTYPES, BOTH(relu)) \
    ENTRY("LeakyRelu", 6, 1, alpha, FLOATING, .reals = leaky_relu_reals, .defaults = {0.01}) \
    ENTRY("ThresholdedRelu", 10, 1, alpha, FLOATING, .reals = thresholded_relu_reals, \
          .defaults = {1}) \
    ENTRY("Elu", 6, 1, alpha, FLOATING, .reals = elu_reals, .defaults = {1}) \
    ENTRY("Celu", 12, 1, alpha, FLOATING, .reals = celu_reals, .defaults = {1}) \
    ENTRY("Selu", 6, 1, RULES(FLOAT("alpha"), FLOAT("gamma")), FLOATING, .reals = selu_reals, \
          .defaults = {1.6732632423543772, 1.0507009873554805}) \
    ENTRY("Sigmoid", 6, 1, NULL, FLOATING, .reals = sigmoid_reals) \
    ENTRY("HardSigmoid", 6, 1, RULES(FLOAT("alpha"), FLOAT("beta")), FLOATING, \
          .reals = hard_sigmoid_reals, .defaults = {0.2, 0.5}) \
    ENTRY("HardSwish", 14, 1, NULL, FLOATING, .reals = hard_swish_reals) \
    ENTRY("Swish", 24, 1, alpha, FLOATING, .reals = swish_reals, .defaults = {1}) \
    ENTRY("SwiGLU", 28, 2, alpha, FLOATING, .reals = swiglu_reals, .defaults = {1}) \
    ENTRY("Gelu", 20, 1, approximate, FLOATING, .reals = gelu_reals, .choices = approximations) \
    ENTRY("GeGLU", 29, 2, approximate, FLOATING, .reals = geglu_reals, .choices = approximations) \
    ENTRY("Softplus", 1, 1, NULL, FLOATING, .reals = softplus_reals) \
    ENTRY("Softsign", 1, 1, NULL, FLOATING, .reals = softsign_reals) \
    ENTRY("Mish", 18, 1, NULL, FLOATING, .reals = mish_reals) \
    ENTRY("Shrink", 9, 1, RULES(FLOAT("bias"), FLOAT("lambd")), NUMERIC_DTYPES, \
          .reals = shrink_reals, .defaults = {0, 0.5})

static const opd_operator operators[] = {
    ACTIVATIONS(PLAIN_OPERATOR)
    {POINTWISE("PRelu", 6, 0, NULL, NUMERIC_DTYPES, ALL(prelu)), ARITY(2, 2, 1, 1),
     .infer = infer_prelu},
    {POINTWISE("Clip", 6, 10, RULES(FLOAT("min"), FLOAT("max")), NUMERIC_DTYPES, ALL(clip)),
     ARITY(1, 1, 1, 1), .infer = infer_clip},
    {POINTWISE("Clip", 11, 0, NULL, NUMERIC_DTYPES, ALL(clip)), ARITY(1, 3, 1, 1),
     .infer = infer_clip},
};

static const opd_kernel kernels[] = {
    ACTIVATIONS(PLAIN_KERNEL)
    {POINTWISE_KERNEL("PRelu", NUMERIC_DTYPES, NUMERIC_DTYPES), .run = pointwise_run},
    {POINTWISE_KERNEL("Clip", NUMERIC_DTYPES, NUMERIC_DTYPES), .run = run_clip},
};
/* clang-format on */

const opd_table activation_table = TABLE(operators, kernels);

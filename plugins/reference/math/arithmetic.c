/* Pointwise arithmetic on two or more operands. Integers wrap, and dividing one by zero gives 0. */
#include "plugins/reference/core/pointwise.h"
#include "plugins/reference/core/scalar.h"

static int64_t int_divide(int64_t x, int64_t y)
{
    if (y == -1) {
        return wrapping_subtract(0, x);
    }
    return y == 0 ? 0 : x / y;
}

static int64_t int_modulo(int64_t x, int64_t y, bool truncate)
{
    int64_t rest = y == 0 || y == -1 ? 0 : x % y;

    return truncate || rest == 0 || (rest < 0) == (y < 0) ? rest : rest + y;
}

static double real_modulo(double x, double y, bool truncate)
{
    double rest = fmod(x, y);

    if (truncate) {
        return rest;
    }
    return rest == 0 || (rest < 0) == (y < 0) ? copysign(rest, y) : rest + y;
}

static int64_t int_power(int64_t base, int64_t exponent)
{
    int64_t result = 1;

    if (exponent < 0 && base != 1 && base != -1) {
        return 0;
    }
    for (uint64_t bits = (uint64_t)exponent; bits; bits >>= 1) {
        result = bits & 1 ? wrapping_multiply(result, base) : result;
        base = wrapping_multiply(base, base);
    }
    return result;
}

static opd_status infer_power(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    TRY(check_dtype(node, 0, NUMERIC_DTYPES, error));
    TRY(check_dtype(node, 1, NUMERIC_DTYPES, error));
    return pointwise_shape(node, node->inputs[0]->dtype, outputs[0], error);
}

static opd_status bind_fold(opd_call *call, opd_error *error)
{
    (void)error;
    if (call->input_count > 2) {
        call->workspace_bytes = (size_t)tensor_count(call->outputs[0]) * sizeof(double);
    }
    return OPD_OK;
}

/* Partial results stay wide, in the workspace. The constant is Mean's divisor. */
static opd_status run_fold(const opd_call *call, opd_error *error)
{
    const opd_tensor *output = call->outputs[0];
    opd_dtype wide = dtype_is_float(output->dtype) ? OPD_FLOAT64 : OPD_INT64;
    opd_tensor partial = tensor_contiguous(call->workspace, wide, output->rank, output->shape);

    (void)error;
    if (call->input_count == 1) {
        tensor_copy(call->host, output, call->inputs[0]);
    }
    for (size_t i = 1; i < call->input_count; i++) {
        bool last = i + 1 == call->input_count;
        double divisor = last ? (double)call->input_count : 1;
        const opd_tensor *tensors[] = {last ? output : &partial,
                                       i == 1 ? call->inputs[0] : &partial, call->inputs[i]};

        pointwise_apply(call, tensors, 2, &divisor);
    }
    return OPD_OK;
}

/* clang-format off */
REALS(add, X + Y)
INTEGERS(add, wrapping_add(X, Y))
REALS(subtract, X - Y)
INTEGERS(subtract, wrapping_subtract(X, Y))
REALS(multiply, X * Y)
INTEGERS(multiply, wrapping_multiply(X, Y))
REALS(divide, X / Y)
INTEGERS(divide, int_divide(X, Y))
UNSIGNED(divide, Y == 0 ? 0 : X / Y)
REALS(modulo, real_modulo(X, Y, A != 0))
INTEGERS(modulo, int_modulo(X, Y, A != 0))
UNSIGNED(modulo, Y == 0 ? 0 : X % Y)
REALS(power, Y == 2 ? X * X : pow(X, Y))
INTEGERS(power, int_power(X, Y))
REALS(maximum, real_maximum(X, Y))
INTEGERS(maximum, int_maximum(X, Y))
UNSIGNED(maximum, X > Y ? X : Y)
REALS(minimum, real_minimum(X, Y))
INTEGERS(minimum, int_minimum(X, Y))
UNSIGNED(minimum, X < Y ? X : Y)
REALS(mean, (X + Y) / A)

#define FOLD_OPERATOR(op, allowed, ...) \
    {POINTWISE(op, 6, 0, NULL, allowed, __VA_ARGS__), ARITY(1, OPD_VARIADIC, 1, 1), \
     .infer = pointwise_infer}
#define FOLD_KERNEL(op, allowed) \
    {POINTWISE_KERNEL(op, allowed, allowed), .bind = bind_fold, .run = run_fold}
#define BINARY_KERNEL(op) \
    {POINTWISE_KERNEL(op, NUMERIC_DTYPES, NUMERIC_DTYPES), .run = pointwise_run}

static const opd_operator operators[] = {
    LEGACY_OPERATORS("Add", 6, pointwise_infer, NUMERIC_DTYPES, BOTH(add))
    LEGACY_OPERATORS("Sub", 6, pointwise_infer, NUMERIC_DTYPES, BOTH(subtract))
    LEGACY_OPERATORS("Mul", 6, pointwise_infer, NUMERIC_DTYPES, BOTH(multiply))
    LEGACY_OPERATORS("Div", 6, pointwise_infer, NUMERIC_DTYPES, ALL(divide))
    FLAGGED_LEGACY_OPERATORS(OPD_OPERATOR_SENSITIVE, "Pow", 1, infer_power, NUMERIC_DTYPES,
                             BOTH(power))
    SENSITIVE_OPERATOR("Mod", 10, 2, RULES(INT("fmod")), NUMERIC_DTYPES, ALL(modulo))
    FOLD_OPERATOR("Sum", NUMERIC_DTYPES, BOTH(add)),
    FOLD_OPERATOR("Mean", OPD_FLOAT_DTYPES, .reals = mean_reals),
    FOLD_OPERATOR("Max", NUMERIC_DTYPES, ALL(maximum)),
    FOLD_OPERATOR("Min", NUMERIC_DTYPES, ALL(minimum)),
};

static const opd_kernel kernels[] = {
    BINARY_KERNEL("Add"),
    BINARY_KERNEL("Sub"),
    BINARY_KERNEL("Mul"),
    BINARY_KERNEL("Div"),
    BINARY_KERNEL("Pow"),
    BINARY_KERNEL("Mod"),
    FOLD_KERNEL("Sum", NUMERIC_DTYPES),
    FOLD_KERNEL("Mean", OPD_FLOAT_DTYPES),
    FOLD_KERNEL("Max", NUMERIC_DTYPES),
    FOLD_KERNEL("Min", NUMERIC_DTYPES),
};
/* clang-format on */

const opd_table arithmetic_table = TABLE(operators, kernels);

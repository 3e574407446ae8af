/* Comparisons, logic, operations on bits, and Where. */
#include "plugins/reference/core/pointwise.h"

#define BOOLEAN OPD_BIT(OPD_BOOL)

/* Narrow operands arrive sign-extended and wrap when stored, so 64 bits serve for every width. */
static int64_t shift(int64_t x, int64_t distance, bool right)
{
    if (distance < 0 || distance > 63) {
        return right && x < 0 ? -1 : 0;
    }
    return right ? x >> distance : (int64_t)((uint64_t)x << distance);
}

static opd_status infer_where(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    TRY(check_dtype(node, 0, BOOLEAN, error));
    TRY(check_same_dtype(node, 1, 2, OPD_ALL_DTYPES, error));
    return pointwise_shape(node, node->inputs[1]->dtype, outputs[0], error);
}

static const char *const directions[] = {"LEFT", "RIGHT", NULL};

/* clang-format off */
#define ORDERED(name, expression) NUMBERS(name, expression) UNSIGNED(name, expression)

NUMBERS(equal, X == Y)
ORDERED(less, X < Y)
ORDERED(greater, X > Y)
ORDERED(at_most, X <= Y)
ORDERED(at_least, X >= Y)
REALS(is_nan, isnan(X) != 0)
REALS(is_infinite, isinf(X) && (X < 0 ? A : B) != 0)
INTEGERS(not, !X)
INTEGERS(complement, ~X)
INTEGERS(and, X & Y)
INTEGERS(or, X | Y)
INTEGERS(xor, X ^ Y)
INTEGERS(shift, shift(X, Y, A != 0))
UNSIGNED(shift, Y > 63 ? 0 : A != 0 ? X >> Y : X << Y)
NUMBERS(where, X != 0 ? Y : Z)

#define PREDICATES(ENTRY) \
    ENTRY("LessOrEqual", 12, 2, NULL, NUMERIC_DTYPES, ALL(at_most), .predicate = true) \
    ENTRY("GreaterOrEqual", 12, 2, NULL, NUMERIC_DTYPES, ALL(at_least), .predicate = true) \
    ENTRY("IsNaN", 9, 1, NULL, OPD_FLOAT_DTYPES, .reals = is_nan_reals, .predicate = true) \
    ENTRY("IsInf", 10, 1, RULES(INT("detect_negative"), INT("detect_positive")), OPD_FLOAT_DTYPES, \
          .reals = is_infinite_reals, .predicate = true, .defaults = {1, 1}) \
    ENTRY("Not", 1, 1, NULL, BOOLEAN, .ints = not_ints)

#define LEGACY_PREDICATES(ENTRY) \
    ENTRY("Equal", 1, pointwise_infer, OPD_ALL_DTYPES, BOTH(equal), .predicate = true) \
    ENTRY("Less", 1, pointwise_infer, NUMERIC_DTYPES, ALL(less), .predicate = true) \
    ENTRY("Greater", 1, pointwise_infer, NUMERIC_DTYPES, ALL(greater), .predicate = true) \
    ENTRY("And", 1, pointwise_infer, BOOLEAN, .ints = and_ints) \
    ENTRY("Or", 1, pointwise_infer, BOOLEAN, .ints = or_ints) \
    ENTRY("Xor", 1, pointwise_infer, BOOLEAN, .ints = xor_ints)

#define BITWISE(ENTRY) \
    ENTRY("BitwiseNot", 18, 1, NULL, OPD_INTEGER_DTYPES, .ints = complement_ints) \
    ENTRY("BitwiseAnd", 18, 2, NULL, OPD_INTEGER_DTYPES, .ints = and_ints) \
    ENTRY("BitwiseOr", 18, 2, NULL, OPD_INTEGER_DTYPES, .ints = or_ints) \
    ENTRY("BitwiseXor", 18, 2, NULL, OPD_INTEGER_DTYPES, .ints = xor_ints) \
    ENTRY("BitShift", 11, 2, RULES(REQUIRED(STRING, "direction")), OPD_INTEGER_DTYPES, \
          .ints = shift_ints, .uints = shift_uints, .choices = directions)

#define PREDICATE_KERNEL(op, first, count, rules, allowed, ...) \
    {POINTWISE_KERNEL(op, allowed, BOOLEAN), .run = pointwise_run},
#define LEGACY_KERNEL(op, first, infer, allowed, ...) \
    {POINTWISE_KERNEL(op, allowed, BOOLEAN), .run = pointwise_run},

static const opd_operator operators[] = {
    PREDICATES(PLAIN_OPERATOR)
    LEGACY_PREDICATES(LEGACY_OPERATORS)
    BITWISE(PLAIN_OPERATOR)
    {POINTWISE("Where", 9, 0, NULL, OPD_ALL_DTYPES, BOTH(where)), ARITY(3, 3, 1, 1),
     .infer = infer_where},
};

static const opd_kernel kernels[] = {
    PREDICATES(PREDICATE_KERNEL)
    LEGACY_PREDICATES(LEGACY_KERNEL)
    BITWISE(PLAIN_KERNEL)
    {POINTWISE_KERNEL("Where", OPD_ALL_DTYPES, OPD_ALL_DTYPES), .run = pointwise_run},
};
/* clang-format on */

const opd_table logic_table = TABLE(operators, kernels);

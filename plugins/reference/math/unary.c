/* Mathematical functions of one operand. */
#include "plugins/reference/core/pointwise.h"
#include "plugins/reference/core/scalar.h"

/* clang-format off */
REALS(absolute, fabs(X))
INTEGERS(absolute, wrapping_absolute(X))
UNSIGNED(absolute, X)
REALS(negate, -X)
INTEGERS(negate, wrapping_subtract(0, X))
REALS(sign, isnan(X) ? X : (X > 0) - (X < 0))
REALS(reciprocal, 1 / X)
REALS(ceil, ceil(X))
REALS(floor, floor(X))
REALS(round, nearbyint(X))
REALS(sqrt, sqrt(X))
REALS(exp, exp(X))
REALS(expm1, expm1(X))
REALS(log, log(X))
REALS(log1p, log1p(X))
REALS(erf, erf(X))
REALS(sin, sin(X))
REALS(cos, cos(X))
REALS(tan, tan(X))
REALS(asin, asin(X))
REALS(acos, acos(X))
REALS(atan, atan(X))
REALS(sinh, sinh(X))
REALS(cosh, cosh(X))
REALS(tanh, tanh(X))
REALS(asinh, asinh(X))
REALS(acosh, acosh(X))
REALS(atanh, atanh(X))

#define FUNCTIONS(ENTRY) \
    ENTRY("Abs", 6, 1, NULL, NUMERIC_DTYPES, ALL(absolute)) \
    ENTRY("Neg", 6, 1, NULL, NUMERIC_DTYPES, BOTH(negate)) \
    ENTRY("Sign", 9, 1, NULL, NUMERIC_DTYPES, .reals = sign_reals) \
    ENTRY("Erf", 9, 1, NULL, NUMERIC_DTYPES, .reals = erf_reals) \
    ENTRY("Atan", 7, 1, NULL, OPD_FLOAT_DTYPES, .reals = atan_reals) \
    ENTRY("Tanh", 6, 1, NULL, OPD_FLOAT_DTYPES, .reals = tanh_reals) \
    ENTRY("Asinh", 9, 1, NULL, OPD_FLOAT_DTYPES, .reals = asinh_reals)

/* These leave the range of float16, or magnify the rounding of their input. */
#define SENSITIVE_FUNCTIONS(ENTRY) \
    ENTRY("Reciprocal", 6, 1, NULL, OPD_FLOAT_DTYPES, .reals = reciprocal_reals) \
    ENTRY("Ceil", 6, 1, NULL, OPD_FLOAT_DTYPES, .reals = ceil_reals) \
    ENTRY("Floor", 6, 1, NULL, OPD_FLOAT_DTYPES, .reals = floor_reals) \
    ENTRY("Round", 11, 1, NULL, OPD_FLOAT_DTYPES, .reals = round_reals) \
    ENTRY("Sqrt", 6, 1, NULL, OPD_FLOAT_DTYPES, .reals = sqrt_reals) \
    ENTRY("Exp", 6, 1, NULL, OPD_FLOAT_DTYPES, .reals = exp_reals) \
    ENTRY("Expm1", 29, 1, NULL, OPD_FLOAT_DTYPES, .reals = expm1_reals) \
    ENTRY("Log", 6, 1, NULL, OPD_FLOAT_DTYPES, .reals = log_reals) \
    ENTRY("Log1p", 29, 1, NULL, OPD_FLOAT_DTYPES, .reals = log1p_reals) \
    ENTRY("Sin", 7, 1, NULL, OPD_FLOAT_DTYPES, .reals = sin_reals) \
    ENTRY("Cos", 7, 1, NULL, OPD_FLOAT_DTYPES, .reals = cos_reals) \
    ENTRY("Tan", 7, 1, NULL, OPD_FLOAT_DTYPES, .reals = tan_reals) \
    ENTRY("Asin", 7, 1, NULL, OPD_FLOAT_DTYPES, .reals = asin_reals) \
    ENTRY("Acos", 7, 1, NULL, OPD_FLOAT_DTYPES, .reals = acos_reals) \
    ENTRY("Sinh", 9, 1, NULL, OPD_FLOAT_DTYPES, .reals = sinh_reals) \
    ENTRY("Cosh", 9, 1, NULL, OPD_FLOAT_DTYPES, .reals = cosh_reals) \
    ENTRY("Acosh", 9, 1, NULL, OPD_FLOAT_DTYPES, .reals = acosh_reals) \
    ENTRY("Atanh", 9, 1, NULL, OPD_FLOAT_DTYPES, .reals = atanh_reals)

static const opd_operator operators[] = {
    FUNCTIONS(PLAIN_OPERATOR) SENSITIVE_FUNCTIONS(SENSITIVE_OPERATOR)};
static const opd_kernel kernels[] = {FUNCTIONS(PLAIN_KERNEL) SENSITIVE_FUNCTIONS(PLAIN_KERNEL)};
/* clang-format on */

const opd_table unary_table = TABLE(operators, kernels);

/* Pointwise operators, each given by a formula that is applied to widened rows. */
#ifndef REFERENCE_CORE_POINTWISE_H
#define REFERENCE_CORE_POINTWISE_H

#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

#define FORMULA_MAX_OPERANDS 3
#define FORMULA_MAX_CONSTANTS 2

/* The result replaces the first row. */
typedef void real_formula(double (*rows)[ROW_MAX], int64_t length, const double *constants);
typedef void int_formula(int64_t (*rows)[ROW_MAX], int64_t length, const double *constants);
typedef void uint_formula(uint64_t (*rows)[ROW_MAX], int64_t length, const double *constants);

/* What opd_operator.data points to. */
struct formula {
    uint32_t dtypes;
    real_formula *reals;
    int_formula *ints;   /* used if there is one and no input is floating */
    uint_formula *uints; /* for uint64, if `ints` looks at signs */
    bool predicate;      /* the result is bool */
    /* The constants are the operator's first attributes, in the order of their rules. */
    double defaults[FORMULA_MAX_CONSTANTS];
    const char *const *choices; /* a string attribute counts as its place in here */
};

/* Define a formula from an expression in the operands X, Y and Z and the constants A and B. */
#define X (rows[0][i])
#define Y (rows[1][i])
#define Z (rows[2][i])
#define A (constants[0])
#define B (constants[1])
#define FORMULA(type, name, expression)                                                            \
    static void name(type(*rows)[ROW_MAX], int64_t length, const double *constants)                \
    {                                                                                              \
        (void)constants;                                                                           \
        for (int64_t i = 0; i < length; i++) {                                                     \
            X = (expression);                                                                      \
        }                                                                                          \
    }
#define REALS(name, expression) FORMULA(double, name##_reals, expression)
#define INTEGERS(name, expression) FORMULA(int64_t, name##_ints, expression)
#define UNSIGNED(name, expression) FORMULA(uint64_t, name##_uints, expression)
#define NUMBERS(name, expression) REALS(name, expression) INTEGERS(name, expression)
#define BOTH(name) .reals = name##_reals, .ints = name##_ints
#define ALL(name) BOTH(name), .uints = name##_uints

#define RULES(...) ((const opd_attribute_rule[]){__VA_ARGS__, {0}})

/* The arguments after `allowed` initialise the rest of the formula. */
#define POINTWISE(op, first, last, rules, allowed, ...)                                            \
    OPERATOR(op, first, last), .attributes = (rules), .batch = batch_pointwise,                    \
                               .data = &(const struct formula)                                     \
    {                                                                                              \
        .dtypes = (allowed), __VA_ARGS__                                                           \
    }

/* clang-format off */
#define POINTWISE_SIGNATURE(in, out) \
    ((const opd_signature[]){{ \
        INPUTS({.dtypes = (in), .density = OPD_STRIDED, .flags = OPD_OPERAND_IN_PLACE}), \
        OUTPUTS(STRIDED(out))}})
#define POINTWISE_KERNEL(op, in, out) \
    KERNEL(op, POINTWISE_SIGNATURE(in, out)), THREADED, .supports = supports_any

/* For a list of ENTRY(op, first opset, inputs, rules, dtypes, rest of the formula). */
#define PLAIN_OPERATOR(op, first, count, rules, allowed, ...) \
    {POINTWISE(op, first, 0, rules, allowed, __VA_ARGS__), ARITY(count, count, 1, 1), \
     .infer = pointwise_infer},
#define SENSITIVE_OPERATOR(op, first, count, rules, allowed, ...) \
    {POINTWISE(op, first, 0, rules, allowed, __VA_ARGS__), ARITY(count, count, 1, 1), SENSITIVE, \
     .infer = pointwise_infer},
#define PLAIN_KERNEL(op, first, count, rules, allowed, ...) \
    {POINTWISE_KERNEL(op, allowed, allowed), .run = pointwise_run},

/* The same for binary operators that had the attributes "broadcast" and "axis" before opset 7. */
#define LEGACY_OPERATORS(op, first, infer_function, allowed, ...) \
    FLAGGED_LEGACY_OPERATORS(0, op, first, infer_function, allowed, __VA_ARGS__)
#define FLAGGED_LEGACY_OPERATORS(bits, op, first, infer_function, allowed, ...) \
    {POINTWISE(op, first, 6, RULES(INT("axis"), INT("broadcast")), allowed, __VA_ARGS__), \
     ARITY(2, 2, 1, 1), .flags = (bits), .infer = (infer_function)}, \
    {POINTWISE(op, 7, 0, NULL, allowed, __VA_ARGS__), ARITY(2, 2, 1, 1), .flags = (bits), \
     .infer = (infer_function)},
/* clang-format on */

/* Gives output 0 this dtype, and the shape to which all inputs broadcast. */
opd_status pointwise_shape(const opd_node *node, opd_dtype dtype, opd_value *output,
                           opd_error *error);

/* For inputs of one dtype. */
opd_status pointwise_infer(const opd_node *node, opd_value *const *outputs, opd_error *error);
opd_status pointwise_run(const opd_call *call, opd_error *error);

/* Applies the node's formula to other tensors: the result, then `count` operands. */
void pointwise_apply(const opd_call *call, const opd_tensor *const *tensors, size_t count,
                     const double *constants);

#endif

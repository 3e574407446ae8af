/* Comparisons, logic, Where, integer arithmetic and casts, each on its operands' own dtypes. They
 * wait for memory, so they are compiled once, and the compiler vectorises them. */
#include "plugins/common/arguments.h"
#include "plugins/simd/elementwise/pointwise.h"

#define DTYPE_LIMIT (OPD_BOOL + 1)
#define BLOCK 16 /* elements: a constant count is vectorised without any other flags */

/* Defines a formula from an expression of the elements a, b and c. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types */
#define TYPED(name, result, first, others, arity, expression)                                      \
    static inline result name##_of(first a, others b, others c)                                    \
    {                                                                                              \
        (void)b, (void)c;                                                                          \
        return (result)(expression);                                                               \
    }                                                                                              \
    static void name(const struct pointwise_tile *given)                                           \
    {                                                                                              \
        const struct pointwise_tile tile = *given;                                                 \
                                                                                                   \
        for (int64_t row = 0, i; row < tile.rows; row++) {                                         \
            result *to = (result *)tile.output + row * tile.output_pitch;                          \
            const first *a = (const first *)tile.inputs[0] + row * tile.pitches[0];                \
            const others *b = (const others *)ROW_OF(arity > 1, others);                           \
            const others *c = (const others *)ROW_OF(arity - 1, others);                           \
                                                                                                   \
            for (i = 0; i + BLOCK <= tile.columns; i += BLOCK) {                                   \
                INDEPENDENT                                                                        \
                for (int j = 0; j < BLOCK; j++) {                                                  \
                    to[i + j] = name##_of(a[i + j], b[i + j], c[i + j]);                           \
                }                                                                                  \
            }                                                                                      \
            for (; i < tile.columns; i++) {                                                        \
                to[i] = name##_of(a[i], b[i], c[i]);                                               \
            }                                                                                      \
        }                                                                                          \
    }
/* NOLINTEND(bugprone-macro-parentheses) */
#define ROW_OF(input, type) ((const type *)tile.inputs[input] + row * tile.pitches[input])

#ifdef __clang__
#define INDEPENDENT
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* Integers wrap, and dividing one by zero gives 0. */
#define WRAPPING(x, op, y) ((uint64_t)(x)op(uint64_t)(y))

static inline int64_t quotient(int64_t a, int64_t b)
{
    return b == 0 ? 0 : b == -1 ? (int64_t)WRAPPING(0, -, a) : a / b;
}

static inline int64_t truncated_rest(int64_t a, int64_t b)
{
    return b == 0 || b == -1 ? 0 : a % b;
}

static inline int64_t floored_rest(int64_t a, int64_t b)
{
    int64_t rest = truncated_rest(a, b);

    return rest == 0 || (rest < 0) == (b < 0) ? rest : rest + b;
}

/* By the dtype of the last input, or for Cast of the output. */
typedef formula *const formulas[DTYPE_LIMIT];

/* clang-format off */
#define COMPARISON(name, op) \
    TYPED(name##_float, uint8_t, float, float, 2, a op b) \
    TYPED(name##_int32, uint8_t, int32_t, int32_t, 2, a op b) \
    TYPED(name##_int64, uint8_t, int64_t, int64_t, 2, a op b) \
    TYPED(name##_uint8, uint8_t, uint8_t, uint8_t, 2, a op b) \
    static formulas name = {[OPD_FLOAT32] = name##_float, [OPD_INT32] = name##_int32, \
                            [OPD_INT64] = name##_int64, [OPD_UINT8] = name##_uint8};
#define LOGIC(name, inputs, expression) \
    TYPED(name##_bool, uint8_t, uint8_t, uint8_t, inputs, expression) \
    static formulas name = {[OPD_BOOL] = name##_bool};
#define INTEGERS(name, inputs, expression) \
    TYPED(name##_int32, int32_t, int32_t, int32_t, inputs, expression) \
    TYPED(name##_int64, int64_t, int64_t, int64_t, inputs, expression) \
    static formulas name = {[OPD_INT32] = name##_int32, [OPD_INT64] = name##_int64};
#define CASTS(name, type, number, int32, int64) \
    TYPED(name##_bool, uint8_t, type, type, 1, a != 0) \
    TYPED(name##_float, float, type, type, 1, number) \
    TYPED(name##_int32, int32_t, type, type, 1, int32) \
    TYPED(name##_int64, int64_t, type, type, 1, int64) \
    TYPED(name##_uint8, uint8_t, type, type, 1, int32) \
    static formulas name = {[OPD_BOOL] = name##_bool, [OPD_FLOAT32] = name##_float, \
                            [OPD_INT32] = name##_int32, [OPD_INT64] = name##_int64, \
                            [OPD_UINT8] = name##_uint8};

COMPARISON(equal, ==)
COMPARISON(less, <)
COMPARISON(greater, >)
COMPARISON(at_most, <=)
COMPARISON(at_least, >=)
LOGIC(negation, 1, a == 0)
LOGIC(both, 2, (a != 0) & (b != 0))
LOGIC(either, 2, (a | b) != 0)
LOGIC(just_one, 2, (a != 0) ^ (b != 0))
INTEGERS(add, 2, WRAPPING(a, +, b))
INTEGERS(subtract, 2, WRAPPING(a, -, b))
INTEGERS(multiply, 2, WRAPPING(a, *, b))
INTEGERS(divide, 2, quotient(a, b))
INTEGERS(modulo, 2, floored_rest(a, b))
INTEGERS(truncated_modulo, 2, truncated_rest(a, b))
INTEGERS(minimum, 2, a < b ? a : b)
INTEGERS(maximum, 2, a > b ? a : b)
INTEGERS(negate, 1, WRAPPING(0, -, a))
CASTS(from_bool, uint8_t, a != 0, a != 0, a != 0)
CASTS(from_uint8, uint8_t, a, a, a)
CASTS(from_int32, int32_t, a, a, a)
CASTS(from_int64, int64_t, a, a, a)
CASTS(from_float, float, a, real_to_int(a, INT32_MIN, INT32_MAX), real_to_int(a, INT64_MIN, INT64_MAX))
TYPED(where_1, uint8_t, uint8_t, uint8_t, 3, a ? b : c)
TYPED(where_4, uint32_t, uint8_t, uint32_t, 3, a ? b : c)
TYPED(where_8, uint64_t, uint8_t, uint64_t, 3, a ? b : c)
TYPED(is_nan_float, uint8_t, float, float, 1, isnan(a) != 0)
/* clang-format on */

static formulas is_nan = {[OPD_FLOAT32] = is_nan_float};
static formulas where = {[OPD_BOOL] = where_1,
                         [OPD_UINT8] = where_1,
                         [OPD_FLOAT32] = where_4,
                         [OPD_INT32] = where_4,
                         [OPD_INT64] = where_8};

static formula *find_cast(opd_dtype from, opd_dtype to)
{
    static formula *const *const casts[DTYPE_LIMIT] = {
        [OPD_BOOL] = from_bool,   [OPD_UINT8] = from_uint8,   [OPD_INT32] = from_int32,
        [OPD_INT64] = from_int64, [OPD_FLOAT32] = from_float,
    };
    bool vectorised = (OPD_BIT(from) | OPD_BIT(to)) == (OPD_BIT(OPD_FLOAT32) | OPD_BIT(OPD_UINT8));

    return from == to || vectorised ? NULL : casts[from][to]; /* a view, or cast.c */
}

static formula *find_formula(const opd_call *call)
{
    const opd_node *node = call->node;
    opd_dtype dtype = node->inputs[node->input_count - 1]->dtype;
    formula *const *table = call->kernel->data;

    if (!table) {
        return find_cast(dtype, node->outputs[0]->dtype);
    }
    return (node_int(node, "fmod", 0) ? truncated_modulo : table)[dtype];
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_node *node = call->node;
    struct activation none = activation_none();

    if (!find_formula(call)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it has no loop for these dtypes");
    }
    if ((node->declaration->max_inputs == OPD_VARIADIC && node->input_count != 2) ||
        legacy_broadcast_shift(node) != 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it takes two inputs whose last axes line up");
    }
    return pointwise_estimate(call, &none, 4, estimate);
}

static opd_status bind(opd_call *call, opd_error *error)
{
    struct pointwise pointwise = {.apply = find_formula(call),
                                  .activation = activation_none(),
                                  .input_count = (int)call->input_count,
                                  .typed = true};

    return pointwise_bind(call, &pointwise, error);
}

#define INDEX_DTYPES (OPD_BIT(OPD_INT32) | OPD_BIT(OPD_INT64))
#define USUAL_DTYPES (INDEX_DTYPES | OPD_BIT(OPD_FLOAT32) | OPD_BIT(OPD_UINT8) | OPD_BIT(OPD_BOOL))

/* clang-format off */
#define SIGNATURE(allowed) \
    {INPUTS({.dtypes = (allowed), .density = OPD_STRIDED}), \
     OUTPUTS({.dtypes = (allowed), .density = OPD_STRIDED})}
#define KERNEL(op, array, table) \
    {PARALLEL_KERNEL("typed", op), SIGNATURES(array), .data = (table), .supports = supports, \
     .bind = bind, .run = parallel_for_run}
/* clang-format on */

static const opd_signature usual[] = {SIGNATURE(USUAL_DTYPES)};
static const opd_signature booleans[] = {SIGNATURE(OPD_BIT(OPD_BOOL))};
static const opd_signature integers[] = {SIGNATURE(INDEX_DTYPES)};

static const opd_kernel kernels[] = {
    KERNEL("Equal", usual, equal),
    KERNEL("Less", usual, less),
    KERNEL("Greater", usual, greater),
    KERNEL("LessOrEqual", usual, at_most),
    KERNEL("GreaterOrEqual", usual, at_least),
    KERNEL("IsNaN", usual, is_nan),
    KERNEL("Not", booleans, negation),
    KERNEL("And", booleans, both),
    KERNEL("Or", booleans, either),
    KERNEL("Xor", booleans, just_one),
    KERNEL("Where", usual, where),
    KERNEL("Cast", usual, NULL),
    KERNEL("Add", integers, add),
    KERNEL("Sub", integers, subtract),
    KERNEL("Mul", integers, multiply),
    KERNEL("Div", integers, divide),
    KERNEL("Mod", integers, modulo),
    KERNEL("Min", integers, minimum),
    KERNEL("Max", integers, maximum),
    KERNEL("Neg", integers, negate),
};

DEFINE_TABLE(typed, kernels);

/* The Reduce operators. */
#include "plugins/reference/math/reduce.h"

#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/scalar.h"

static uint32_t dropped_axes(const opd_node *node, uint32_t axes)
{
    return node_int(node, "keepdims", 1) ? 0 : axes;
}

void reduction_shape(const opd_node *node, uint32_t axes, opd_dtype dtype, opd_value *output)
{
    const opd_value *input = node->inputs[0];

    value_set(output, dtype, 0, NULL);
    for (int axis = 0; axis < input->rank; axis++) {
        if (!(dropped_axes(node, axes) & OPD_BIT(axis))) {
            output->shape[output->rank++] = axes & OPD_BIT(axis) ? 1 : input->shape[axis];
        }
    }
}

bool reduction_batch(const opd_node *node, uint32_t axes, const opd_batch *inputs,
                     opd_batch *outputs)
{
    if (!batch_along(node, axes, inputs, outputs)) {
        return false;
    }
    outputs[0].axis -= __builtin_popcount(dropped_axes(node, axes) & (OPD_BIT(inputs[0].axis) - 1));
    return true;
}

opd_tensor reduction_output(const opd_call *call, uint32_t axes)
{
    const opd_tensor *output = call->outputs[0];
    uint32_t dropped = dropped_axes(call->node, axes);
    opd_tensor kept = {.data = output->data, .dtype = output->dtype, .rank = call->inputs[0]->rank};

    for (int axis = 0, own = 0; axis < kept.rank; axis++) {
        kept.shape[axis] = 1;
        if (!(dropped & OPD_BIT(axis))) {
            kept.shape[axis] = output->shape[own];
            kept.strides[axis] = output->strides[own++];
        }
    }
    return kept;
}

/* What opd_operator.data points to. The tasks add a row to a double, or to an int64_t. */
struct reduction {
    uint32_t dtypes;
    double start;
    row_task *reals;
    row_task *ints; /* NULL: integers are reduced as reals */
    double (*finish)(double total);
    bool mean;
};

/* clang-format off */
#define ACCUMULATOR(name, type, load, expression) \
    static void name(void *context, const struct row *rows) \
    { \
        type total = *(type *)context; \
        type values[ROW_MAX]; \
        load(rows, values); \
        for (int64_t i = 0; i < rows->length; i++) { \
            type x = values[i]; \
            total = (expression); \
        } \
        *(type *)context = total; \
    }
#define REALS(name, expression) ACCUMULATOR(name##_reals, double, row_load, expression)
#define INTEGERS(name, expression) ACCUMULATOR(name##_ints, int64_t, row_load_ints, expression)
#define KEY(value) int_sort_key(rows->dtype, value)

REALS(sum, total + x)
INTEGERS(sum, wrapping_add(total, x))
REALS(magnitude, total + fabs(x))
INTEGERS(magnitude, wrapping_add(total, KEY(x) < KEY(0) ? wrapping_subtract(0, x) : x))
REALS(square, total + x * x)
INTEGERS(square, wrapping_add(total, wrapping_multiply(x, x)))
REALS(product, total * x)
INTEGERS(product, wrapping_multiply(total, x))
REALS(maximum, real_maximum(total, x))
INTEGERS(maximum, KEY(x) > KEY(total) ? x : total)
REALS(minimum, real_minimum(total, x))
INTEGERS(minimum, KEY(x) < KEY(total) ? x : total)
REALS(log_add, real_log_add(total, x))
/* clang-format on */

static void reduce_part(void *context, const opd_tensor *parts, const int64_t *index, size_t thread)
{
    const struct reduction *reduction = context;
    const opd_tensor *input = &parts[1];
    int64_t count = tensor_count(input);

    (void)index;
    (void)thread;
    if (reduction->ints && !dtype_is_float(input->dtype) && count > 0) {
        bool is_uint64 = input->dtype == OPD_UINT64;
        int64_t total = is_uint64 ? (int64_t)real_to_uint64(reduction->start)
                                  : real_to_int(reduction->start, INT64_MIN, INT64_MAX);

        for_each_row(NULL, &input, 1, reduction->ints, &total);
        if (reduction->mean) {
            total = is_uint64 ? (int64_t)((uint64_t)total / (uint64_t)count) : total / count;
        }
        tensor_set_int(parts, 0, total);
        return;
    }
    /* Over nothing, an infinite start saturates to the end of the dtype's range. */
    double total = input->dtype == OPD_BOOL ? reduction->start > 0 : reduction->start;

    for_each_row(NULL, &input, 1, reduction->reals, &total);
    total = reduction->mean ? total / (double)count : total;
    tensor_set(parts, 0, reduction->finish ? reduction->finish(total) : total);
}

static opd_status infer_reduce(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const struct reduction *reduction = node->declaration->data;
    uint32_t axes = 0;

    TRY(check_dtype(node, 0, reduction->dtypes, error));
    TRY(reduce_axes(node, &axes, error));
    reduction_shape(node, axes, node->inputs[0]->dtype, outputs[0]);
    return OPD_OK;
}

static bool batch_reduce(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    uint32_t axes = 0;

    (void)samples;
    return reduce_axes(node, &axes, NULL) == OPD_OK && reduction_batch(node, axes, inputs, outputs);
}

static opd_status run_reduce(const opd_call *call, opd_error *error)
{
    struct reduction reduction = *(const struct reduction *)call->node->declaration->data;
    uint32_t axes = 0;

    TRY(reduce_axes(call->node, &axes, error));
    opd_tensor output = reduction_output(call, axes);

    for_each_part(call->host, (const opd_tensor *[]){&output, call->inputs[0]}, 2, axes,
                  reduce_part, &reduction);
    return OPD_OK;
}

/* clang-format off */
#define BOTH(name) .reals = name##_reals, .ints = name##_ints

/* ENTRY(op, the opset in which the axes became an input, dtypes, rest of the reduction) */
#define REDUCTIONS(ENTRY) \
    ENTRY("ReduceMean", 18, NUMERIC_DTYPES, BOTH(sum), .mean = true) \
    ENTRY("ReduceMax", 18, OPD_ALL_DTYPES, BOTH(maximum), .start = -INFINITY) \
    ENTRY("ReduceMin", 18, OPD_ALL_DTYPES, BOTH(minimum), .start = INFINITY)

/* Their results grow with the number of elements. */
#define GROWING_REDUCTIONS(ENTRY) \
    ENTRY("ReduceSum", 13, NUMERIC_DTYPES, BOTH(sum)) \
    ENTRY("ReduceProd", 18, NUMERIC_DTYPES, BOTH(product), .start = 1) \
    ENTRY("ReduceL1", 18, NUMERIC_DTYPES, BOTH(magnitude)) \
    ENTRY("ReduceL2", 18, NUMERIC_DTYPES, .reals = square_reals, .finish = sqrt) \
    ENTRY("ReduceSumSquare", 18, NUMERIC_DTYPES, BOTH(square)) \
    ENTRY("ReduceLogSum", 18, NUMERIC_DTYPES, .reals = sum_reals, .finish = log) \
    ENTRY("ReduceLogSumExp", 18, NUMERIC_DTYPES, .reals = log_add_reals, .start = -INFINITY)

#define REDUCE(allowed, ...) \
    .data = &(const struct reduction){.dtypes = (allowed), __VA_ARGS__}, .infer = infer_reduce, \
    .batch = batch_reduce
#define FLAGGED_OPERATORS(bits, op, change, ...) \
    {OPERATOR(op, 1, (change) - 1), ARITY(1, 1, 1, 1), ATTRIBUTES(INTS("axes"), INT("keepdims")), \
     .flags = (bits), REDUCE(__VA_ARGS__)}, \
    {OPERATOR(op, change, 0), ARITY(1, 2, 1, 1), .value_inputs = OPD_BIT(1), .flags = (bits), \
     ATTRIBUTES(INT("keepdims"), INT("noop_with_empty_axes")), REDUCE(__VA_ARGS__)},
#define REDUCE_OPERATORS(...) FLAGGED_OPERATORS(0, __VA_ARGS__)
#define GROWING_OPERATORS(...) FLAGGED_OPERATORS(OPD_OPERATOR_SENSITIVE, __VA_ARGS__)
#define REDUCE_KERNEL(op, change, allowed, ...) \
    {KERNEL(op, ((const opd_signature[]){{INPUTS(STRIDED(allowed)), OUTPUTS(STRIDED(allowed))}})), \
     THREADED, .supports = supports_any, .run = run_reduce},

static const opd_operator operators[] = {
    REDUCTIONS(REDUCE_OPERATORS) GROWING_REDUCTIONS(GROWING_OPERATORS)};
static const opd_kernel kernels[] = {REDUCTIONS(REDUCE_KERNEL) GROWING_REDUCTIONS(REDUCE_KERNEL)};
/* clang-format on */

const opd_table reduce_table = TABLE(operators, kernels);

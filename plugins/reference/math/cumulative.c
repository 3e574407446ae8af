/* Running totals along an axis. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"
#include "plugins/reference/core/scalar.h"

/* What opd_operator.data points to. */
struct accumulation {
    double start;
    double (*real)(double total, double x);
    int64_t (*integer)(int64_t total, int64_t x); /* NULL: floats only */
};

struct scan {
    const struct accumulation *accumulation;
    int axis;
    bool reverse;
    bool exclusive;
};

static double real_add(double x, double y)
{
    return x + y;
}

static double real_multiply(double x, double y)
{
    return x * y;
}

static void scan_line(void *context, const opd_tensor *parts, const int64_t *index, size_t thread)
{
    const struct scan *scan = context;
    int64_t length = parts->shape[scan->axis];
    double real = scan->accumulation->start;
    int64_t integer = real_to_int(real, 0, 1);

    (void)index;
    (void)thread;
    for (int64_t step = 0; step < length; step++) {
        int64_t i = scan->reverse ? length - 1 - step : step;
        int64_t to = i * parts[0].strides[scan->axis];
        int64_t from = i * parts[1].strides[scan->axis];

        if (dtype_is_float(parts->dtype)) {
            double next = scan->accumulation->real(real, tensor_get(&parts[1], from));

            tensor_set(parts, to, scan->exclusive ? real : next);
            real = next;
        } else {
            int64_t next = scan->accumulation->integer(integer, tensor_get_int(&parts[1], from));

            tensor_set_int(parts, to, scan->exclusive ? integer : next);
            integer = next;
        }
    }
}

/* The axis decides no shape, so an input that holds it need not be a constant. */
static bool known_axis(const opd_node *node, int64_t *axis)
{
    const opd_value *input = node_input(node, 1);

    *axis = input && input->data ? element_get_int(input->dtype, input->data, 0)
                                 : node_int(node, "axis", 0);
    return !input || input->data;
}

static opd_status infer_scan(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const struct accumulation *accumulation = node->declaration->data;
    int64_t given = 0;
    int axis = 0;

    TRY(check_dtype(node, 0, accumulation->integer ? NUMERIC_DTYPES : OPD_FLOAT_DTYPES, error));
    TRY(check_dtype(node, 1, INDEX_DTYPES, error));
    TRY(check_scalar(node, 1, error));
    value_set_like(outputs[0], node->inputs[0]);
    (void)known_axis(node, &given);
    return axis_normalize(given, node->inputs[0]->rank, &axis, error);
}

static bool batch_scan(const opd_node *node, int64_t samples, const opd_batch *inputs,
                       opd_batch *outputs)
{
    int64_t given = 0;
    int axis = 0;

    (void)samples;
    return known_axis(node, &given) &&
           axis_normalize(given, node->inputs[0]->rank, &axis, NULL) == OPD_OK &&
           batch_along(node, OPD_BIT(axis), inputs, outputs);
}

static opd_status run_scan(const opd_call *call, opd_error *error)
{
    const opd_node *node = call->node;
    const opd_tensor *axis = call_input(call, 1);
    struct scan scan = {
        .accumulation = node->declaration->data,
        .reverse = node_int(node, "reverse", 0) != 0,
        .exclusive = node_int(node, "exclusive", 0) != 0,
    };

    TRY(axis_normalize(axis ? tensor_get_int(axis, 0) : node_int(node, "axis", 0),
                       call->inputs[0]->rank, &scan.axis, error));
    for_each_part(call->host, (const opd_tensor *[]){call->outputs[0], call->inputs[0]}, 2,
                  OPD_BIT(scan.axis), scan_line, &scan);
    return OPD_OK;
}

static const struct accumulation sum = {0, real_add, wrapping_add};
static const struct accumulation product = {1, real_multiply, wrapping_multiply};
static const struct accumulation log_sum = {-INFINITY, real_log_add, NULL};

#define SCAN(accumulation)                                                                         \
    .data = &(accumulation), SENSITIVE, .infer = infer_scan, .batch = batch_scan

static const opd_operator operators[] = {
    {OPERATOR("CumSum", 11, 0), ARITY(2, 2, 1, 1), ATTRIBUTES(INT("exclusive"), INT("reverse")),
     SCAN(sum)},
    {OPERATOR("CumProd", 26, 0), ARITY(2, 2, 1, 1), ATTRIBUTES(INT("exclusive"), INT("reverse")),
     SCAN(product)},
    {OPERATOR("LogCumSumExp", 29, 0), ARITY(1, 1, 1, 1), ATTRIBUTES(INT("axis")), SCAN(log_sum)},
};

static const opd_kernel kernels[] = {
    {KERNEL("CumSum", strided_numbers), THREADED, .supports = supports_any, .run = run_scan},
    {KERNEL("CumProd", strided_numbers), THREADED, .supports = supports_any, .run = run_scan},
    {KERNEL("LogCumSumExp", strided_floats), THREADED, .supports = supports_any, .run = run_scan},
};

const opd_table cumulative_table = TABLE(operators, kernels);

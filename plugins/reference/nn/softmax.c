/* Softmax, LogSoftmax and Hardmax. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

struct softmax {
    bool logarithm;
    double largest;
    double total;
};

/* Before opset 13 these operators act on all axes from "axis" on, taken as one. */
static uint32_t softmax_axes(const opd_node *node)
{
    if (node->opset >= 13) {
        return OPD_BIT(node_axis(node, -1));
    }
    return OPD_BIT(node->inputs[0]->rank) - OPD_BIT(node_axis(node, 1));
}

static opd_status infer_softmax(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    int axis = 0;

    TRY(check_dtype(node, 0, OPD_FLOAT_DTYPES, error));
    TRY(check_axis(node, node->opset >= 13 ? -1 : 1, &axis, error));
    value_set_like(outputs[0], node->inputs[0]);
    return OPD_OK;
}

static bool batch_softmax(const opd_node *node, int64_t samples, const opd_batch *inputs,
                          opd_batch *outputs)
{
    (void)samples;
    return batch_along(node, softmax_axes(node), inputs, outputs);
}

static opd_status supports_softmax(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    double count = (double)value_count(call->node->inputs[0]);

    (void)error;
    estimate_plain(call, 5 * count, estimate);
    estimate->cost += 2 * COST_OF_FUNCTION * count;
    return OPD_OK;
}

static void find_largest(void *context, const struct row *rows)
{
    struct softmax *softmax = context;
    double values[ROW_MAX];

    row_load(&rows[0], values);
    for (int64_t i = 0; i < rows[0].length; i++) {
        softmax->largest = values[i] > softmax->largest ? values[i] : softmax->largest;
    }
}

static void add_exponentials(void *context, const struct row *rows)
{
    struct softmax *softmax = context;
    double values[ROW_MAX];

    row_load(&rows[0], values);
    for (int64_t i = 0; i < rows[0].length; i++) {
        softmax->total += exp(values[i] - softmax->largest);
    }
}

static void write_probabilities(void *context, const struct row *rows)
{
    const struct softmax *softmax = context;
    double logarithm = log(softmax->total);
    double values[ROW_MAX];

    row_load(&rows[1], values);
    for (int64_t i = 0; i < rows[1].length; i++) {
        double shifted = values[i] - softmax->largest;

        values[i] = softmax->logarithm ? shifted - logarithm : exp(shifted) / softmax->total;
    }
    row_store(&rows[0], values);
}

static void softmax_part(void *context, const opd_tensor *parts, const int64_t *index,
                         size_t thread)
{
    const opd_tensor *tensors[] = {&parts[0], &parts[1]};
    struct softmax softmax = {*(const bool *)context, -INFINITY, 0};

    (void)index;
    (void)thread;
    for_each_row(NULL, tensors + 1, 1, find_largest, &softmax);
    for_each_row(NULL, tensors + 1, 1, add_exponentials, &softmax);
    for_each_row(NULL, tensors, 2, write_probabilities, &softmax);
}

/* The first largest element wins, and NaN is larger than any number. */
static void hardmax_part(void *context, const opd_tensor *parts, const int64_t *start,
                         size_t thread)
{
    int64_t index[OPD_MAX_RANK] = {0};
    int64_t largest_at = 0;
    double largest = -INFINITY;

    (void)context;
    (void)start;
    (void)thread;
    do {
        double value = tensor_get(&parts[1], tensor_offset(&parts[1], index));

        if (value > largest || isnan(value)) {
            largest = value;
            largest_at = tensor_offset(&parts[0], index);
        }
    } while (!isnan(largest) && index_next(parts[1].rank, parts[1].shape, index));
    tensor_fill(NULL, &parts[0], 0);
    tensor_set(&parts[0], largest_at, 1);
}

static opd_status run_softmax(const opd_call *call, opd_error *error)
{
    bool logarithm = node_is(call->node, "LogSoftmax");

    (void)error;
    for_each_part(call->host, (const opd_tensor *[]){call->outputs[0], call->inputs[0]}, 2,
                  softmax_axes(call->node),
                  node_is(call->node, "Hardmax") ? hardmax_part : softmax_part, &logarithm);
    return OPD_OK;
}

#define SOFTMAX_OPERATOR(op)                                                                       \
    OPERATOR(op, 1, 0), ARITY(1, 1, 1, 1), ATTRIBUTES(INT("axis")), .infer = infer_softmax,        \
                                                                    .batch = batch_softmax
#define SOFTMAX_KERNEL(op)                                                                         \
    KERNEL(op, strided_floats), THREADED, .supports = supports_softmax, .run = run_softmax

static const opd_operator operators[] = {
    {SOFTMAX_OPERATOR("Softmax"), SENSITIVE},
    {SOFTMAX_OPERATOR("LogSoftmax"), SENSITIVE},
    {SOFTMAX_OPERATOR("Hardmax")},
};

static const opd_kernel kernels[] = {
    {SOFTMAX_KERNEL("Softmax")},
    {SOFTMAX_KERNEL("LogSoftmax")},
    {SOFTMAX_KERNEL("Hardmax")},
};

const opd_table softmax_table = TABLE(operators, kernels);

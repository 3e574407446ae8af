/* Writing elements by index. Updates are applied in order, so of two at one place the last stays.
 */
#include "plugins/reference/core/scalar.h"
#include "plugins/reference/tensor/index.h"

enum combination {
    REPLACE,
    ADD,
    MULTIPLY,
    MAXIMUM,
    MINIMUM,
    MEAN
};

static const char *const combinations[] = {"none", "add", "mul", "max", "min", "mean", NULL};

struct scatter {
    int combination;
    const opd_tensor *updates;
    opd_tensor target; /* the output, or for a mean the wide sums, contiguous in the workspace */
    int64_t *counts;   /* for a mean: of the updates to each element of the target */
};

static opd_status check_scatter(const opd_node *node, const opd_value *expected, opd_error *error)
{
    const opd_value *updates = node->inputs[2];
    int combination = REPLACE;

    TRY(check_choice(node, "reduction", combinations, &combination, error));
    TRY(check_dtype(node, 0, combination == MEAN ? NUMERIC_DTYPES : OPD_ALL_DTYPES, error));
    TRY(check_dtype(node, 2, OPD_BIT(node->inputs[0]->dtype), error));
    if (!value_same_shape(updates, expected)) {
        return INVALID(error, "updates have shape %s; expected %s", SHAPE_OF(updates),
                       SHAPE_OF(expected));
    }
    return OPD_OK;
}

static int combination_of(const opd_node *node)
{
    int combination = REPLACE;

    (void)check_choice(node, "reduction", combinations, &combination, NULL);
    return combination;
}

static opd_status bind_scatter(opd_call *call, opd_error *error)
{
    (void)error;
    if (combination_of(call->node) == MEAN) {
        call->workspace_bytes = (size_t)tensor_count(call->outputs[0]) * 2 * sizeof(int64_t);
    }
    return OPD_OK;
}

static struct scatter scatter_begin(const opd_call *call)
{
    const opd_tensor *output = call->outputs[0];
    struct scatter scatter = {combination_of(call->node), call->inputs[2], *output, NULL};

    if (scatter.combination == MEAN) {
        opd_dtype wide = dtype_is_float(output->dtype) ? OPD_FLOAT64 : OPD_INT64;

        scatter.target = tensor_contiguous(call->workspace, wide, output->rank, output->shape);
        scatter.counts = (int64_t *)call->workspace + tensor_count(output);
        memset(scatter.counts, 0, (size_t)tensor_count(output) * sizeof *scatter.counts);
    }
    tensor_copy(call->host, &scatter.target, call->inputs[0]);
    return scatter;
}

static void scatter_element(const struct scatter *scatter, int64_t to, int64_t from)
{
    const opd_tensor *target = &scatter->target;

    if (dtype_is_float(target->dtype)) {
        double x = tensor_get(target, to);
        double y = tensor_get(scatter->updates, from);
        double results[] = {y, x + y, x * y, real_maximum(x, y), real_minimum(x, y), x + y};

        tensor_set(target, to, results[scatter->combination]);
    } else {
        int64_t x = tensor_get_int(target, to);
        int64_t y = tensor_get_int(scatter->updates, from);
        bool less = int_sort_key(target->dtype, x) < int_sort_key(target->dtype, y);
        int64_t sum = wrapping_add(x, y);
        int64_t results[] = {y, sum, wrapping_multiply(x, y), less ? y : x, less ? x : y, sum};

        tensor_set_int(target, to, results[scatter->combination]);
    }
    if (scatter->counts) {
        scatter->counts[to]++;
    }
}

static void scatter_end(const struct scatter *scatter, const opd_call *call)
{
    const opd_tensor *sums = &scatter->target;
    int64_t count = tensor_count(sums);

    if (!scatter->counts) {
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        int64_t terms = scatter->counts[i] + 1;

        if (dtype_is_float(sums->dtype)) {
            tensor_set(sums, i, tensor_get(sums, i) / (double)terms);
        } else {
            int64_t sum = tensor_get_int(sums, i);

            tensor_set_int(sums, i, sum / terms - (sum % terms < 0));
        }
    }
    tensor_copy(call->host, call->outputs[0], sums);
}

static opd_status infer_elements(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    value_set_like(outputs[0], node->inputs[0]);
    TRY(check_element_indices(node, error));
    return check_scatter(node, node->inputs[1], error);
}

static bool batch_elements(const opd_node *node, int64_t samples, const opd_batch *inputs,
                           opd_batch *outputs)
{
    (void)samples;
    return batch_alike(node, inputs, outputs) && outputs[0].axis != node_axis(node, 0);
}

static opd_status run_elements(const opd_call *call, opd_error *error)
{
    const opd_tensor *indices = call->inputs[1];
    int along = node_axis(call->node, 0);
    int64_t size = call->inputs[0]->shape[along];
    int64_t index[OPD_MAX_RANK] = {0};

    TRY(check_indices(indices, along, size, error));
    struct scatter scatter = scatter_begin(call);

    for (bool more = tensor_count(indices) > 0; more;
         more = index_next(indices->rank, indices->shape, index)) {
        int64_t move = index_get(indices, tensor_offset(indices, index), size) - index[along];

        scatter_element(
            &scatter, tensor_offset(&scatter.target, index) + move * scatter.target.strides[along],
            tensor_offset(scatter.updates, index));
    }
    scatter_end(&scatter, call);
    return OPD_OK;
}

static opd_status infer_tuples(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    opd_value named = {0};

    value_set_like(outputs[0], node->inputs[0]);
    TRY(tuples_shape(node, 0, &named, error));
    return check_scatter(node, &named, error);
}

static bool batch_tuples(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    int last = node->inputs[1]->rank - 1;
    int rest = (int)node->inputs[1]->shape[last];

    (void)samples;
    outputs[0] = inputs[0];
    return inputs[0].kind == OPD_BATCH_AXIS && inputs[0].axis >= rest &&
           inputs[1].kind == OPD_BATCH_NONE && inputs[2].kind == OPD_BATCH_AXIS &&
           batch_join(&outputs[0], inputs[2], rest - last);
}

static opd_status run_tuples(const opd_call *call, opd_error *error)
{
    const opd_tensor *indices = call->inputs[1];
    int last = indices->rank - 1;
    int64_t index[OPD_MAX_RANK] = {0};

    TRY(check_tuples(indices, call->inputs[0], 0, error));
    struct scatter scatter = scatter_begin(call);
    opd_tensor to = tensor_from_axis(&scatter.target, (int)indices->shape[last]);
    opd_tensor from = tensor_from_axis(scatter.updates, last);

    for (bool more = tensor_count(scatter.updates) > 0; more;
         more = index_next(last, indices->shape, index)) {
        int64_t target = tuple_offset(indices, tensor_offset(indices, index), &scatter.target, 0);
        int64_t source = tensor_offset(scatter.updates, index);
        int64_t inner[OPD_MAX_RANK] = {0};

        do {
            scatter_element(&scatter, target + tensor_offset(&to, inner),
                            source + tensor_offset(&from, inner));
        } while (index_next(to.rank, to.shape, inner));
    }
    scatter_end(&scatter, call);
    return OPD_OK;
}

#define ELEMENTS ARITY(3, 3, 1, 1), .infer = infer_elements, .batch = batch_elements
#define TUPLES ARITY(3, 3, 1, 1), .infer = infer_tuples, .batch = batch_tuples
#define SCATTER_KERNEL(op) KERNEL(op, strided_any), .supports = supports_any, .bind = bind_scatter

static const opd_operator operators[] = {
    {OPERATOR("Scatter", 9, 0), ATTRIBUTES(INT("axis")), ELEMENTS},
    {OPERATOR("ScatterElements", 11, 15), ATTRIBUTES(INT("axis")), ELEMENTS},
    {OPERATOR("ScatterElements", 16, 0), ATTRIBUTES(INT("axis"), STRING("reduction")), ELEMENTS},
    {OPERATOR("ScatterND", 11, 15), TUPLES},
    {OPERATOR("ScatterND", 16, 0), ATTRIBUTES(STRING("reduction")), TUPLES},
};

static const opd_kernel kernels[] = {
    {SCATTER_KERNEL("Scatter"), .run = run_elements},
    {SCATTER_KERNEL("ScatterElements"), .run = run_elements},
    {SCATTER_KERNEL("ScatterND"), .run = run_tuples},
};

const opd_table scatter_table = TABLE(operators, kernels);

/* Finding the largest or smallest elements along an axis. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/scalar.h"
#include "plugins/reference/math/reduce.h"

struct search {
    int axis;
    bool largest;
    bool last; /* of equal elements */
    int64_t k;
    struct candidate *heaps; /* k for each thread */
};

/* A NaN counts as the extreme either way, as in numpy and PyTorch. */
static void find_extreme(void *context, const opd_tensor *parts, const int64_t *index,
                         size_t thread)
{
    const struct search *search = context;
    const opd_tensor *input = &parts[1];
    bool floating = dtype_is_float(input->dtype);
    int64_t best = INT64_MIN;
    int64_t place = 0;

    (void)index;
    (void)thread;
    for (int64_t i = 0; i < input->shape[search->axis]; i++) {
        int64_t key = tensor_sort_key(input, i * input->strides[search->axis]);

        key = search->largest || (floating && key == NAN_KEY) ? key : ~key;
        if (key > best || (search->last && key == best)) {
            best = key;
            place = i;
        }
    }
    tensor_set_int(parts, 0, place);
}

static opd_status infer_extreme(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    int axis = 0;

    TRY(check_dtype(node, 0, NUMERIC_DTYPES, error));
    TRY(check_axis(node, 0, &axis, error));
    if (node->inputs[0]->shape[axis] == 0) {
        return INVALID(error, "axis %d of %s is empty; expected an element to choose", axis,
                       SHAPE_OF(node->inputs[0]));
    }
    reduction_shape(node, OPD_BIT(axis), OPD_INT64, outputs[0]);
    return OPD_OK;
}

static bool batch_extreme(const opd_node *node, int64_t samples, const opd_batch *inputs,
                          opd_batch *outputs)
{
    (void)samples;
    return reduction_batch(node, OPD_BIT(node_axis(node, 0)), inputs, outputs);
}

static opd_status run_extreme(const opd_call *call, opd_error *error)
{
    struct search search = {
        .axis = node_axis(call->node, 0),
        .largest = node_is(call->node, "ArgMax"),
        .last = node_int(call->node, "select_last_index", 0) != 0,
    };
    opd_tensor output = reduction_output(call, OPD_BIT(search.axis));

    (void)error;
    for_each_part(call->host, (const opd_tensor *[]){&output, call->inputs[0]}, 2,
                  OPD_BIT(search.axis), find_extreme, &search);
    return OPD_OK;
}

struct candidate {
    int64_t key;
    int64_t place;
};

static bool worse(struct candidate a, struct candidate b)
{
    return a.key < b.key || (a.key == b.key && a.place > b.place);
}

/* Replaces the root of a heap that keeps its worst candidate there. */
static void heap_replace(struct candidate *heap, int64_t count, struct candidate candidate)
{
    int64_t hole = 0;

    for (int64_t child = 1; child < count; child = 2 * hole + 1) {
        child += child + 1 < count && worse(heap[child + 1], heap[child]);
        if (!worse(heap[child], candidate)) {
            break;
        }
        heap[hole] = heap[child];
        hole = child;
    }
    heap[hole] = candidate;
}

static void find_top(void *context, const opd_tensor *parts, const int64_t *index, size_t thread)
{
    const struct search *search = context;
    const opd_tensor *input = &parts[2];
    struct candidate *heap = search->heaps + (int64_t)thread * search->k;
    int axis = search->axis;

    (void)index;
    for (int64_t i = 0; i < search->k; i++) {
        heap[i] = (struct candidate){INT64_MIN, INT64_MAX};
    }
    for (int64_t i = 0; i < input->shape[axis]; i++) {
        int64_t key = tensor_sort_key(input, i * input->strides[axis]);
        struct candidate candidate = {search->largest ? key : ~key, i};

        if (worse(heap[0], candidate)) {
            heap_replace(heap, search->k, candidate);
        }
    }
    for (int64_t i = search->k - 1; i >= 0; i--) {
        memcpy(tensor_at(&parts[0], i * parts[0].strides[axis]),
               tensor_at(input, heap[0].place * input->strides[axis]),
               opd_dtype_size(input->dtype));
        tensor_set_int(&parts[1], i * parts[1].strides[axis], heap[0].place);
        heap_replace(heap, i, heap[i]);
    }
}

static opd_status infer_top(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *input = node->inputs[0];
    struct int_list list;
    int axis = 0;

    TRY(check_dtype(node, 0, NUMERIC_DTYPES, error));
    TRY(check_axis(node, -1, &axis, error));
    TRY(check_scalar(node, 1, error));
    TRY(node_int_list(node, "k", 1, &list, error));
    int64_t k = int_list_get(&list, 0);

    if (k < 0 || k > input->shape[axis]) {
        return INVALID(error, "k is %" PRId64 "; expected 0 to %" PRId64 ", the size of axis %d", k,
                       input->shape[axis], axis);
    }
    value_set_like(outputs[0], input);
    outputs[0]->shape[axis] = k;
    value_set(outputs[1], OPD_INT64, input->rank, outputs[0]->shape);
    return OPD_OK;
}

static bool batch_top(const opd_node *node, int64_t samples, const opd_batch *inputs,
                      opd_batch *outputs)
{
    (void)samples;
    return batch_along(node, OPD_BIT(node_axis(node, -1)), inputs, outputs);
}

static opd_status supports_top(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_node *node = call->node;
    double depth = log2((double)node->outputs[0]->shape[node_axis(node, -1)] + 1);

    (void)error;
    return estimate_plain(call, (double)value_count(node->inputs[0]) * depth, estimate);
}

static opd_status bind_top(opd_call *call, opd_error *error)
{
    int64_t k = call->outputs[0]->shape[node_axis(call->node, -1)];
    int64_t threads = int_minimum(call->host->threads, tensor_count(call->outputs[0]) / k);

    (void)error;
    call->workspace_bytes = (size_t)(threads * k) * sizeof(struct candidate);
    return OPD_OK;
}

static opd_status run_top(const opd_call *call, opd_error *error)
{
    int axis = node_axis(call->node, -1);
    struct search search = {
        .axis = axis,
        .largest = node_int(call->node, "largest", 1) != 0,
        .k = call->outputs[0]->shape[axis],
        .heaps = call->workspace,
    };

    (void)error;
    for_each_part(call->host,
                  (const opd_tensor *[]){call->outputs[0], call->outputs[1], call->inputs[0]}, 3,
                  OPD_BIT(axis), find_top, &search);
    return OPD_OK;
}

/* clang-format off */
#define EXTREME ARITY(1, 1, 1, 1), .infer = infer_extreme, .batch = batch_extreme
#define EXTREME_OPERATORS(op) \
    {OPERATOR(op, 1, 11), ATTRIBUTES(INT("axis"), INT("keepdims")), EXTREME}, \
    {OPERATOR(op, 12, 0), ATTRIBUTES(INT("axis"), INT("keepdims"), INT("select_last_index")), \
     EXTREME}
/* clang-format on */
#define TOP .infer = infer_top, .batch = batch_top

static const opd_operator operators[] = {
    EXTREME_OPERATORS("ArgMax"),
    EXTREME_OPERATORS("ArgMin"),
    {OPERATOR("TopK", 1, 9), ARITY(1, 1, 2, 2), ATTRIBUTES(INT("axis"), REQUIRED(INT, "k")), TOP},
    {OPERATOR("TopK", 10, 10), ARITY(2, 2, 2, 2), ATTRIBUTES(INT("axis")),
     .value_inputs = OPD_BIT(1), TOP},
    {OPERATOR("TopK", 11, 0), ARITY(2, 2, 2, 2),
     ATTRIBUTES(INT("axis"), INT("largest"), INT("sorted")), .value_inputs = OPD_BIT(1), TOP},
};

static const opd_kernel kernels[] = {
    {KERNEL("ArgMax", strided_numbers), THREADED, .supports = supports_any, .run = run_extreme},
    {KERNEL("ArgMin", strided_numbers), THREADED, .supports = supports_any, .run = run_extreme},
    {KERNEL("TopK", strided_numbers), THREADED, .supports = supports_top, .bind = bind_top,
     .run = run_top},
};

const opd_table top_k_table = TABLE(operators, kernels);

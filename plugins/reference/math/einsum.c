/* Einsum. Operands are multiplied in one at a time, from the left, and a label is summed away as
 * soon as nothing later needs it, so a chain of matrices costs no more than its products. */
#include "plugins/common/einsum.h"
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

/* A tensor whose axes are labels, with stride 0 for those that it lacks. */
struct factor {
    opd_tensor memory; /* data and dtype */
    int64_t strides[LABEL_COUNT];
};

/* The labels of a loop nest. */
struct loops {
    int count;
    int labels[LABEL_COUNT];
    int64_t sizes[LABEL_COUNT];
};

struct contraction {
    struct factor result;
    struct factor left;
    struct factor right;
    struct loops kept;
    struct loops summed;
};

/* The labels of the result after operands 0 to `step`. */
static uint64_t labels_after(const struct equation *equation, size_t step)
{
    uint64_t seen = 0;
    uint64_t needed = equation->output.mask;

    for (size_t i = 0; i < equation->operand_count; i++) {
        *(i <= step ? &seen : &needed) |= equation->operands[i].mask;
    }
    return seen & needed;
}

static uint64_t labels_during(const struct equation *equation, size_t step)
{
    return equation->operands[step].mask | (step > 0 ? labels_after(equation, step - 1) : 0);
}

/* Sizes of 0 count as 1, so this bounds every product of these sizes. */
static double volume(const struct equation *equation, uint64_t labels)
{
    double product = 1;

    for (int label = 0; label < LABEL_COUNT; label++) {
        product *= labels & LABEL(label) ? fmax((double)equation->sizes[label], 1) : 1;
    }
    return product;
}

static double largest_intermediate(const struct equation *equation)
{
    double largest = 0;

    for (size_t step = 0; step + 1 < equation->operand_count; step++) {
        largest = fmax(largest, volume(equation, labels_after(equation, step)));
    }
    return largest;
}

/* ---- The operator ---- */

static opd_status infer_einsum(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    struct equation equation;

    TRY(check_same_dtype(node, 0, MOST_OPERANDS, NUMERIC_DTYPES, error));
    TRY(equation_read(&equation, node, error));
    outputs[0]->dtype = node->inputs[0]->dtype;
    outputs[0]->rank = equation.output.rank;
    for (int axis = 0; axis < equation.output.rank; axis++) {
        outputs[0]->shape[axis] = equation.sizes[equation.output.labels[axis]];
    }
    return OPD_OK;
}

static int einsum_axis(const opd_node *node, size_t input, int axis)
{
    struct equation equation;

    if (equation_read(&equation, node, NULL) != OPD_OK) {
        return -1;
    }
    const uint8_t *labels = equation.output.labels;
    const uint8_t *found =
        memchr(labels, equation.operands[input].labels[axis], equation.output.rank);

    return found ? (int)(found - labels) : -1;
}

static bool batch_einsum(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    (void)samples;
    return batch_mapped(node, einsum_axis, inputs, outputs);
}

/* An equation that only reorders one operand's axes. */
static bool view_einsum(const opd_node *node, size_t index, const int64_t *input_strides,
                        int64_t *strides, int64_t *offset)
{
    int rank = node->inputs[0]->rank;

    (void)index;
    if (node->input_count > 1 || node->outputs[0]->rank != rank) {
        return false;
    }
    for (int axis = 0; axis < rank; axis++) {
        int target = einsum_axis(node, 0, axis);

        if (target < 0) {
            return false;
        }
        strides[target] = input_strides[axis];
    }
    *offset = 0;
    return true;
}

static opd_status supports_einsum(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct equation equation;
    double flops = 0;

    TRY(equation_read(&equation, call->node, error));
    for (size_t step = 0; step < equation.operand_count; step++) {
        flops += 2 * volume(&equation, labels_during(&equation, step));
    }
    estimate_plain(call, flops, estimate);
    estimate->cost += COST_OF_FUNCTION * (largest_intermediate(&equation) +
                                          (double)value_count(call->node->outputs[0]));
    return OPD_OK;
}

static opd_status bind_einsum(opd_call *call, opd_error *error)
{
    struct equation equation;

    TRY(equation_read(&equation, call->node, error));
    return reserve_doubles(
        call, (equation.operand_count > 2 ? 2 : 1) * largest_intermediate(&equation), error);
}

static struct loops loops_over(const struct equation *equation, uint64_t labels)
{
    struct loops loops = {0};

    for (int label = 0; label < LABEL_COUNT; label++) {
        if ((labels & LABEL(label)) && equation->sizes[label] > 1) {
            loops.labels[loops.count] = label;
            loops.sizes[loops.count++] = equation->sizes[label];
        }
    }
    if (loops.count == 0) {
        loops.sizes[loops.count++] = 1; /* so that there is always an innermost loop */
    }
    return loops;
}

static struct factor factor_of(const opd_tensor *tensor, const struct term *term)
{
    struct factor factor = {.memory = *tensor};

    for (int axis = 0; axis < term->rank; axis++) {
        factor.strides[term->labels[axis]] += tensor->shape[axis] > 1 ? tensor->strides[axis] : 0;
    }
    return factor;
}

static struct factor factor_dense(void *data, opd_dtype dtype, const struct loops *loops)
{
    struct factor factor = {.memory = {.data = data, .dtype = dtype}};
    int64_t stride = 1;

    for (int i = loops->count - 1; i >= 0; i--) {
        factor.strides[loops->labels[i]] = loops->sizes[i] > 1 ? stride : 0;
        stride *= loops->sizes[i];
    }
    return factor;
}

static int64_t factor_offset(const struct factor *factor, const struct loops *loops,
                             const int64_t *index)
{
    int64_t offset = 0;

    for (int i = 0; i < loops->count; i++) {
        offset += index[i] * factor->strides[loops->labels[i]];
    }
    return offset;
}

/* Along the innermost summed label. */
static struct row factor_row(const struct factor *factor, const struct contraction *contraction,
                             const int64_t *kept, const int64_t *summed)
{
    const struct loops *loops = &contraction->summed;
    int64_t offset =
        factor_offset(factor, &contraction->kept, kept) + factor_offset(factor, loops, summed);

    return (struct row){tensor_at(&factor->memory, offset), factor->memory.dtype,
                        factor->strides[loops->labels[loops->count - 1]],
                        loops->sizes[loops->count - 1]};
}

static void contract(void *context, int64_t begin, int64_t end, size_t thread)
{
    const struct contraction *contraction = context;
    const struct factor *result = &contraction->result;
    bool real = dtype_is_float(result->memory.dtype);
    int64_t kept[LABEL_COUNT] = {0};
    int64_t summed[LABEL_COUNT] = {0};

    (void)thread;
    index_from_position(contraction->kept.count, contraction->kept.sizes, begin, kept);
    for (int64_t i = begin; i < end; i++) {
        int64_t offset = factor_offset(result, &contraction->kept, kept);
        double sum = 0;
        uint64_t exact = 0;

        do {
            struct row left = factor_row(&contraction->left, contraction, kept, summed);
            struct row right = factor_row(&contraction->right, contraction, kept, summed);

            if (real) {
                sum += row_dot(left, right);
            } else {
                exact += row_dot_ints(left, right);
            }
        } while (index_next(contraction->summed.count - 1, contraction->summed.sizes, summed));
        if (real) {
            tensor_set(&result->memory, offset, sum);
        } else {
            tensor_set_int(&result->memory, offset, (int64_t)exact);
        }
        (void)index_next(contraction->kept.count, contraction->kept.sizes, kept);
    }
}

static opd_status run_einsum(const opd_call *call, opd_error *error)
{
    const opd_tensor *output = call->outputs[0];
    opd_dtype wide = dtype_is_float(output->dtype) ? OPD_FLOAT64 : OPD_INT64;
    struct contraction contraction = {.left.memory = {.data = &(double){1}, .dtype = OPD_FLOAT64}};
    struct equation equation;

    TRY(equation_read(&equation, call->node, error));
    for (size_t i = 0; i < call->input_count; i++) {
        if (tensor_count(call->inputs[i]) == 0) {
            tensor_fill(call->host, output, 0);
            return OPD_OK;
        }
    }

    /* Intermediate results alternate between two halves of the workspace. */
    size_t half = (size_t)largest_intermediate(&equation);

    for (size_t step = 0; step < equation.operand_count; step++) {
        uint64_t kept = labels_after(&equation, step);
        uint64_t summed = labels_during(&equation, step) & ~kept;

        contraction.kept = loops_over(&equation, kept);
        contraction.summed = loops_over(&equation, summed);
        contraction.right = factor_of(call->inputs[step], &equation.operands[step]);
        contraction.result = step + 1 == equation.operand_count
                                 ? factor_of(output, &equation.output)
                                 : factor_dense((double *)call->workspace + step % 2 * half, wide,
                                                &contraction.kept);
        parallel_for(call->host, (int64_t)volume(&equation, kept), 8 + volume(&equation, summed),
                     contract, &contraction);
        contraction.left = contraction.result;
    }
    return OPD_OK;
}

static const opd_operator operators[] = {
    {OPERATOR("Einsum", 12, 0), ARITY(1, MOST_OPERANDS, 1, 1),
     ATTRIBUTES(REQUIRED(STRING, "equation")), .infer = infer_einsum, .batch = batch_einsum,
     .view = view_einsum},
};

static const opd_kernel kernels[] = {
    {KERNEL("Einsum", strided_numbers), THREADED, .supports = supports_einsum, .bind = bind_einsum,
     .run = run_einsum},
};

const opd_table einsum_table = TABLE(operators, kernels);

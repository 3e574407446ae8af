/* Operators that reduce some axes of their input: reductions, global pools, Softmax, and the
 * normalisations that take their statistics from the input. */
#include <stdlib.h>

#include "plugins/common/arguments.h"
#include "plugins/cudnn/gpu.h"
#include "plugins/cudnn/loop_nest.h"
#include "plugins/cudnn/map.h"

#define DEFAULT_EPSILON 1e-5F
#define ENOUGH_THREADS 32768 /* to keep a GPU busy */
#define LEAST_PER_LANE 2     /* elements for each lane of a group */
#define MOST_PER_LANE 1024   /* and what one lane adds up without losing digits */

/* The operands as views that broadcast to x, and the axes of x that make up a row. */
struct views {
    opd_tensor tensors[OPERAND_COUNT];
    uint32_t axes;
};

struct kind {
    enum gpu_reduction reduction;
    void (*arrange)(struct views *views, const opd_node *node);
};

static uint32_t axes_from(int first)
{
    return ~(OPD_BIT(first) - 1);
}

static void arrange_reduction(struct views *views, const opd_node *node)
{
    opd_tensor *y = &views->tensors[OPERAND_Y];
    const opd_tensor *x = &views->tensors[OPERAND_X];
    opd_tensor given = *y;

    (void)reduce_axes(node, &views->axes, NULL);
    if (given.rank == x->rank) {
        return;
    }
    y->rank = x->rank;
    for (int axis = 0, kept = 0; axis < x->rank; axis++) {
        bool reduced = views->axes & OPD_BIT(axis);

        y->shape[axis] = reduced ? 1 : x->shape[axis];
        y->strides[axis] = reduced ? 0 : given.strides[kept++];
    }
}

static void arrange_global(struct views *views, const opd_node *node)
{
    (void)node;
    views->axes = axes_from(2);
}

/* Before opset 13 the axes from "axis" on count as one. */
static void arrange_softmax(struct views *views, const opd_node *node)
{
    views->axes = node->opset >= 13 ? OPD_BIT(node_axis(node, -1)) : axes_from(node_axis(node, 1));
}

static void arrange_layer(struct views *views, const opd_node *node)
{
    views->axes = axes_from(node_axis(node, -1));
}

static void arrange_instance(struct views *views, const opd_node *node)
{
    for (int i = OPERAND_B; i <= OPERAND_C; i++) {
        opd_tensor *parameter = &views->tensors[i];

        while (parameter->rank < node->inputs[0]->rank - 1) {
            parameter->shape[parameter->rank++] = 1;
        }
    }
    views->axes = axes_from(2);
}

/* Before opset 21 the parameters are per group, which the same split leaves to broadcast. */
static void arrange_group(struct views *views, const opd_node *node)
{
    int64_t groups = node_int(node, "num_groups", 1);

    arrange_instance(views, node);
    for (int i = 0; i < OPERAND_COUNT; i++) {
        views->tensors[i] = tensor_split(&views->tensors[i], i <= OPERAND_X ? 1 : 0, groups);
    }
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const struct kind *kind = call->kernel->data;

    TRY(estimate_traffic(call, kind->reduction <= REDUCTION_MIN ? 1 : 2, estimate, error));
    estimate->flops = (double)value_count(call->node->inputs[0]);
    return OPD_OK;
}

/* Neighbouring threads should read neighbouring elements, unless that leaves too few threads. */
static uint32_t choose_lanes(const struct reduce_args *args, uint64_t count)
{
    bool along = llabs(args->inner.strides[0][OPERAND_X]) == 1;
    bool few = count < ENOUGH_THREADS;

    if (args->length > WARP_THREADS * MOST_PER_LANE ||
        (count * WARP_THREADS < ENOUGH_THREADS && args->length >= BLOCK_THREADS * LEAST_PER_LANE)) {
        return BLOCK_THREADS;
    }
    if (args->length > MOST_PER_LANE || (along && args->length >= WARP_THREADS) ||
        (few && args->length >= WARP_THREADS * LEAST_PER_LANE)) {
        return WARP_THREADS;
    }
    return 1;
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const struct kind *kind = call->kernel->data;
    const opd_tensor *tensors[OPERAND_COUNT] = {call->outputs[0], call->inputs[0],
                                                call_input(call, 1), call_input(call, 2)};
    struct views views = {0};
    struct reduce_args args = {
        .reduction = kind->reduction,
        .epsilon = node_float(call->node, "epsilon", DEFAULT_EPSILON),
    };

    for (int i = 0; i < OPERAND_COUNT; i++) {
        args.operands[i] = operand_of(tensors[i]);
        if (tensors[i]) {
            views.tensors[i] = *tensors[i];
            tensors[i] = &views.tensors[i];
        }
    }
    kind->arrange(&views, call->node);

    uint64_t count = loop_nest_init(&args.outer, tensors, OPERAND_X, ~views.axes);

    args.length = (uint32_t)loop_nest_init(&args.inner, tensors, OPERAND_X, views.axes);
    args.lanes = choose_lanes(&args, count);
    args.threads = (uint32_t)(count * args.lanes);
    return binding_keep(call, &args, sizeof args, error);
}

static opd_status run(const opd_call *call, opd_error *error)
{
    struct reduce_args args = *(const struct reduce_args *)call->binding;

    args.operands[OPERAND_Y].data = call->outputs[0]->data;
    for (int i = OPERAND_X; i < OPERAND_COUNT; i++) {
        args.operands[i].data = data_of(call_input(call, (size_t)(i - OPERAND_X)));
    }
    return gpu_launch(gpu.kernels.reduce, &args, args.threads, call->stream, error);
}

static const opd_signature signatures[] = {{INPUTS(ANY_VIEW(0)), OUTPUTS(ANY_VIEW(0))}};

#define REDUCE(operator_name, reduction, arrange, claimer)                                         \
    {                                                                                              \
        .size = sizeof(opd_kernel), .name = "rows", .op = #operator_name, SIGNATURES(signatures),  \
        .data = &(const struct kind){reduction, arrange}, .claim = (claimer),                      \
        .supports = supports, .bind = bind, .unbind = binding_free, .run = run                     \
    }

static const opd_kernel kernels[] = {
    REDUCE(GlobalAveragePool, REDUCTION_MEAN, arrange_global, NULL),
    REDUCE(GlobalMaxPool, REDUCTION_MAX, arrange_global, NULL),
    REDUCE(ReduceMax, REDUCTION_MAX, arrange_reduction, claim_first_input),
    REDUCE(ReduceMean, REDUCTION_MEAN, arrange_reduction, claim_first_input),
    REDUCE(ReduceMin, REDUCTION_MIN, arrange_reduction, claim_first_input),
    REDUCE(ReduceSum, REDUCTION_SUM, arrange_reduction, claim_first_input),
    REDUCE(Softmax, REDUCTION_SOFTMAX, arrange_softmax, NULL),
    REDUCE(LogSoftmax, REDUCTION_LOG_SOFTMAX, arrange_softmax, NULL),
    REDUCE(GroupNormalization, REDUCTION_DEVIATION, arrange_group, NULL),
    REDUCE(InstanceNormalization, REDUCTION_DEVIATION, arrange_instance, NULL),
    REDUCE(LayerNormalization, REDUCTION_DEVIATION, arrange_layer, NULL),
    REDUCE(RMSNormalization, REDUCTION_ROOT_MEAN_SQUARE, arrange_layer, NULL),
};

const opd_table reduce_table = {.size = sizeof(opd_table), KERNELS(kernels)};

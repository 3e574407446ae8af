/* Broadcasting arithmetic, with the activation that follows it. */
#include "plugins/common/arguments.h"
#include "plugins/simd/elementwise/pointwise.h"

#include <math.h>

FORMULA(add, 2, a + b)
FORMULA(subtract, 2, a - b)
FORMULA(multiply, 2, (a * b))
FORMULA(divide, 2, a / b)
FORMULA(minimum, 2, vec_min(a, b))
FORMULA(maximum, 2, vec_max(a, b))
FORMULA(prelu, 2, vec_if_less(a, vec_zero(), (a * b), a))
FORMULA(multiply_add, 3, vec_fma(a, b, c))
/* Two roundings, as the two nodes would make. */
FORMULA(multiply_then_add, 3, (a * b) + c)

struct binary {
    formula *apply;
    int input_count;
};

static opd_status supports_binary(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct activation activation = region_activation(call->region);

    if (call->node->input_count != 2 || legacy_broadcast_shift(call->node) != 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it takes two inputs whose last axes line up");
    }
    return pointwise_estimate(call, &activation, 2, estimate);
}

static opd_status bind_binary(opd_call *call, opd_error *error)
{
    const struct binary *binary = call->kernel->data;
    struct pointwise pointwise = {.apply = binary->apply,
                                  .activation = region_activation(call->region),
                                  .input_count = binary->input_count};

    return pointwise_bind(call, &pointwise, error);
}

/* A scale and then a shift or a residual. */
static void claim_multiply_add(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    const opd_node *sum = value_sole_consumer(node->outputs[0]);

    (void)kernel;
    if (!node_is(sum, "Add") || legacy_broadcast_shift(sum) != 0) {
        return;
    }
    const opd_value *inputs[] = {node->inputs[0], node->inputs[1],
                                 other_input(sum, node->outputs[0])};
    offer_with_activation(offer, &(opd_region){
                                     .size = sizeof(opd_region),
                                     .nodes = (const opd_node *[]){node, sum},
                                     .node_count = 2,
                                     .inputs = inputs,
                                     .input_count = COUNT_OF(inputs),
                                 });
}

static opd_status supports_batch_norm(const opd_call *call, opd_estimate *estimate,
                                      opd_error *error)
{
    const opd_node *node = call->node;
    struct activation activation = region_activation(call->region);

    if (batch_norm_trains(call->node)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it is in training mode");
    }
    if (node->inputs[0]->rank < 2 || value_count(node->inputs[1]) != node->inputs[0]->shape[1]) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the statistics are not per channel");
    }
    return pointwise_estimate(call, &activation, 2, estimate);
}

static opd_status prepare_batch_norm(opd_call *call, opd_error *error)
{
    int64_t channels = call->node->inputs[0]->shape[1];
    double epsilon = node_float(call->node, "epsilon", 1e-5F);
    const float *scale = call->inputs[1]->data;
    const float *bias = call->inputs[2]->data;
    const float *mean = call->inputs[3]->data;
    const float *variance = call->inputs[4]->data;
    opd_status status = packing_new(call, 2 * channels, error);
    float *packing = call->packing;

    for (int64_t i = 0; !status && i < channels; i++) {
        packing[i] = (float)(scale[i] / sqrt(variance[i] + epsilon));
        packing[channels + i] = (float)(bias[i] - (double)mean[i] * packing[i]);
    }
    return status;
}

static opd_status bind_batch_norm(opd_call *call, opd_error *error)
{
    struct pointwise pointwise = {.apply = multiply_add,
                                  .activation = region_activation(call->region),
                                  .input_count = 3,
                                  .packed_channels = true};

    return pointwise_bind(call, &pointwise, error);
}

static const opd_signature signatures[] = {POINTWISE_SIGNATURES};

static const opd_signature batch_norm_signatures[] = {
    {INPUTS(SHARED_WITH(OPD_OPERAND_IN_PLACE), PACKED), OUTPUTS(SHARED_WITH(0))},
    {INPUTS(STRIDED_WITH(OPD_OPERAND_IN_PLACE), PACKED), OUTPUTS(STRIDED_WITH(0))},
};

#define ARITHMETIC(name, op, ...)                                                                  \
    PARALLEL_KERNEL(name, op), SIGNATURES(signatures),                                             \
        .data = &(const struct binary){__VA_ARGS__}, .supports = supports_binary,                  \
        .bind = bind_binary, .run = parallel_for_run
#define BINARY(op, apply)                                                                          \
    {                                                                                              \
        ARITHMETIC("pointwise", op, apply, 2), .fuses = op " [activation]",                        \
                                               .claim = claim_with_activation                      \
    }

static const opd_kernel kernels[] = {
    BINARY("Add", add),
    BINARY("Sum", add),
    BINARY("Sub", subtract),
    BINARY("Mul", multiply),
    BINARY("Div", divide),
    BINARY("Min", minimum),
    BINARY("Max", maximum),
    BINARY("PRelu", prelu),
    {
        ARITHMETIC("multiply_add", "Mul", multiply_then_add, 3),
        .fuses = "Mul Add [activation]",
        .claim = claim_multiply_add,
    },
    {
        PARALLEL_KERNEL("pointwise", "BatchNormalization"),
        SIGNATURES(batch_norm_signatures),
        .fuses = "BatchNormalization [activation]",
        .claim = claim_with_activation,
        .supports = supports_batch_norm,
        .prepare = prepare_batch_norm,
        .bind = bind_batch_norm,
        .run = parallel_for_run,
    },
};

DEFINE_TABLE(binary, kernels);

/* A scale and a shift per channel after a convolution are the same convolution with other weights.
 * Nothing is folded before one, where padding would make the borders differ. */
#include <math.h>
#include <stdlib.h>

#include "daemon/base/memory.h"
#include "daemon/engine/passes/passes.h"

struct affine {
    double scale;
    double shift;
};

struct convolution {
    struct node *node;
    struct value *weights;
    bool transposed;
    int64_t groups;
    int64_t channels;
    struct affine *affine; /* per output channel; the shift starts as the bias */
};

static bool is_floats(const struct value *value, int64_t count)
{
    return value && value->constant && value->base.dtype == OPD_FLOAT32 &&
           opd_shape_count(value->base.rank, value->base.shape) == count;
}

static bool is_vector(const struct value *value, int64_t count)
{
    return is_floats(value, count) && value->base.rank == 1;
}

static bool read_convolution(struct convolution *convolution, struct node *node)
{
    struct value *weights = node_in(node, 1);
    bool transposed = node_has_op(node, "ConvTranspose");

    if ((!transposed && !node_has_op(node, "Conv")) || !weights->constant ||
        weights->base.dtype != OPD_FLOAT32 || weights->base.rank < 3 || value_bytes(weights) == 0) {
        return false;
    }
    int64_t groups = node_int_attribute(node, "group", 1);
    if (groups < 1 || weights->base.shape[0] % groups != 0) {
        return false;
    }
    *convolution = (struct convolution){
        .node = node,
        .weights = weights,
        .transposed = transposed,
        .groups = groups,
        .channels = transposed ? weights->base.shape[1] * groups : weights->base.shape[0],
    };
    return !node_in(node, 2) || is_vector(node_in(node, 2), convolution->channels);
}

static bool is_batch_norm(const struct convolution *convolution, const struct node *node)
{
    bool fits = node_has_op(node, "BatchNormalization") && node->base.output_count == 1 &&
                !node_int_attribute(node, "training_mode", 0) &&
                node_int_attribute(node, "spatial", 1);

    for (size_t i = 1; fits && i <= 4; i++) {
        fits = is_vector(node_in(node, i), convolution->channels);
    }
    return fits;
}

/* The constant of a Mul or Add, if it is shaped C,1,1 or 1,C,1,1 for the convolution's rank. */
static struct value *channel_operand(const struct convolution *convolution, const struct node *node)
{
    if ((!node_has_op(node, "Mul") && !node_has_op(node, "Add")) ||
        node->base.attribute_count > 0) {
        return NULL;
    }
    struct value *operand = node_in(node, node_in(node, 0)->constant ? 0 : 1);
    int axis = operand->base.rank - convolution->weights->base.rank + 1;
    bool fits = is_floats(operand, convolution->channels) && (axis == 0 || axis == 1) &&
                operand->base.shape[axis] == convolution->channels;
    return fits ? operand : NULL;
}

static struct affine node_affine(const struct convolution *convolution, const struct node *node,
                                 int64_t channel)
{
    const struct value *operand = channel_operand(convolution, node);
    double parameters[4];

    if (operand) {
        double number = ((const float *)operand->base.data)[channel];

        return node_has_op(node, "Mul") ? (struct affine){number, 0} : (struct affine){1, number};
    }
    for (size_t i = 0; i < 4; i++) {
        parameters[i] = ((const float *)node_in(node, i + 1)->base.data)[channel];
    }
    const opd_attribute *epsilon = node_find_attribute(node, "epsilon");
    double scale = parameters[0] / sqrt(parameters[3] + (epsilon ? epsilon->floats[0] : 1e-5F));
    return (struct affine){scale, parameters[1] - parameters[2] * scale};
}

static opd_status hold_constants(const struct node *node, size_t first, opd_error *error)
{
    for (size_t i = first; i < node->base.input_count; i++) {
        struct value *input = node_in(node, i);

        if (input && input->constant && value_hold_data(input, error)) {
            return error->status;
        }
    }
    return OPD_OK;
}

/* Returns false, and changes nothing, if a factor would turn zero weights into NaN. */
static bool absorb(struct convolution *convolution, const struct node *node)
{
    for (int64_t channel = 0; channel < convolution->channels; channel++) {
        if (!isfinite((float)node_affine(convolution, node, channel).scale)) {
            return false;
        }
    }
    for (int64_t channel = 0; channel < convolution->channels; channel++) {
        struct affine next = node_affine(convolution, node, channel);
        struct affine *total = &convolution->affine[channel];

        *total = (struct affine){total->scale * next.scale, total->shift * next.scale + next.shift};
    }
    return true;
}

static struct node *foldable_consumer(const struct convolution *convolution,
                                      const struct value *value)
{
    if (value->base.consumer_count != 1 || (value->base.flags & OPD_VALUE_OUTPUT)) {
        return NULL;
    }
    struct node *node = node_of(value->base.consumers[0]);
    return is_batch_norm(convolution, node) || channel_operand(convolution, node) ? node : NULL;
}

/* One for each run of weights that belongs to a single output channel, or NULL. */
static struct constant *list_factors(const struct convolution *convolution)
{
    const int64_t *shape = convolution->weights->base.shape;
    int64_t count = convolution->transposed ? shape[1] : 1;
    struct constant *factors = constant_new((size_t)(shape[0] * count) * sizeof(double));

    for (int64_t i = 0; factors && i < shape[0]; i++) {
        int64_t first = convolution->transposed ? i / (shape[0] / convolution->groups) * count : i;

        for (int64_t j = 0; j < count; j++) {
            ((double *)factors->data)[i * count + j] = convolution->affine[first + j].scale;
        }
    }
    return factors;
}

/* The weights are scaled only when they are read, which they are not if they are found packed. */
static opd_status rewrite(struct graph *graph, const struct convolution *convolution,
                          struct value *result, opd_error *error)
{
    struct node *node = convolution->node;
    const struct value *old = convolution->weights;
    struct value *weights = graph_add_value(graph, old->base.name);

    if (!weights) {
        return FAIL_NO_MEMORY(error);
    }
    if (value_set_shape(weights, OPD_FLOAT32, old->base.rank, old->base.shape, error) ||
        value_set_constant(weights, constant_new_scaled(old->constant, list_factors(convolution)),
                           error)) {
        return error->status;
    }
    struct value *bias =
        graph_add_constant(graph, "bias", OPD_FLOAT32, 1, &convolution->channels, error);
    if (!bias) {
        return error->status;
    }
    for (int64_t channel = 0; channel < convolution->channels; channel++) {
        ((float *)bias->constant->data)[channel] = (float)convolution->affine[channel].shift;
    }

    const opd_value *inputs[] = {node->inputs[0], &weights->base, &bias->base};
    const opd_value **kept = pool_copy(&graph->pool, inputs, 3, sizeof *inputs);
    if (!kept) {
        return FAIL_NO_MEMORY(error);
    }
    node->base.inputs = node->inputs = kept;
    node->base.input_count = 3;
    node_set_output(node, 0, result);
    return OPD_OK;
}

static opd_status fold_chain(struct graph *graph, struct convolution *convolution, opd_error *error)
{
    const struct value *bias = node_in(convolution->node, 2);
    struct value *result = node_out(convolution->node, 0);

    if (hold_constants(convolution->node, 2, error)) {
        return error->status;
    }
    for (int64_t channel = 0; channel < convolution->channels; channel++) {
        convolution->affine[channel] =
            (struct affine){1, bias ? ((const float *)bias->base.data)[channel] : 0};
    }
    for (const struct node *next; (next = foldable_consumer(convolution, result));) {
        if (hold_constants(next, 0, error)) {
            return error->status;
        }
        if (!absorb(convolution, next)) {
            break;
        }
        result = node_out(next, 0);
    }
    if (result == node_out(convolution->node, 0)) {
        return OPD_OK;
    }
    return rewrite(graph, convolution, result, error);
}

opd_status fold_affine(struct graph *graph, opd_error *error)
{
    for (size_t i = 0; i < graph->node_count; i++) {
        struct convolution convolution;

        if (!node_in(graph->nodes[i], 1) || !read_convolution(&convolution, graph->nodes[i]) ||
            !foldable_consumer(&convolution, node_out(graph->nodes[i], 0))) {
            continue;
        }
        convolution.affine = calloc((size_t)convolution.channels, sizeof *convolution.affine);
        opd_status status =
            convolution.affine ? fold_chain(graph, &convolution, error) : FAIL_NO_MEMORY(error);
        free(convolution.affine);
        if (status) {
            return status;
        }
    }
    return graph_link(graph, error);
}

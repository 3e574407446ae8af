/* Operators that divide by a measure of spread: given, as in BatchNormalization, or taken from the
 * input itself over some of its axes. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

#define DEFAULT_EPSILON 1e-5F

enum spread {
    DEVIATION,       /* sqrt(variance + epsilon), about the mean */
    DEVIATION_AFTER, /* sqrt(variance) + epsilon, about the mean */
    ROOT_MEAN_SQUARE,
    L1_NORM,
    L2_NORM,
};

enum operand {
    X,
    Y,
    SCALE,
    BIAS,
    MEAN,
    RECIPROCAL,
    OPERAND_COUNT,
};

struct normalization {
    enum spread spread;
    double epsilon;
};

struct moments {
    bool absolute;
    double mean;
    double sum;
    double divisor;
};

/* ---- Shapes ---- */

static uint32_t axes_from(const opd_node *node, int first)
{
    return OPD_BIT(node->inputs[0]->rank) - OPD_BIT(first);
}

/* All inputs are floating, and all but the first have exactly this shape. */
static opd_status check_parameters(const opd_node *node, int rank, const int64_t *shape,
                                   opd_error *error)
{
    for (size_t i = 0; i < node->input_count; i++) {
        TRY(check_dtype(node, i, OPD_FLOAT_DTYPES, error));
        if (i > 0) {
            TRY(check_shape(node, i, rank, shape, error));
        }
    }
    return OPD_OK;
}

static bool per_channel(const opd_node *node)
{
    return node_int(node, "spatial", 1) != 0 || node->inputs[0]->rank < 3;
}

static opd_status infer_batch(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *x = node->inputs[0];
    const int64_t one_channel = 1;

    if (node->opset >= 14 && node->output_count > (node_int(node, "training_mode", 0) ? 3U : 1U)) {
        return INVALID(error, "it has %zu outputs; expected 1, or up to 3 with training_mode",
                       node->output_count);
    }
    TRY(check_rank(node, 0, 1, OPD_MAX_RANK, error));
    value_set_like(outputs[0], x);
    for (size_t i = 1; i < node->output_count; i++) {
        value_set_like(outputs[i], node->inputs[3 + (i + 1) % 2]);
    }
    return check_parameters(node, per_channel(node) ? 1 : x->rank - 1,
                            x->rank > 1 ? x->shape + 1 : &one_channel, error);
}

static opd_status infer_instance(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    TRY(check_rank(node, 0, 3, OPD_MAX_RANK, error));
    value_set_like(outputs[0], node->inputs[0]);
    return check_parameters(node, 1, node->inputs[0]->shape + 1, error);
}

static opd_status infer_group(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *x = node->inputs[0];
    int64_t groups = node_int(node, "num_groups", 0);

    TRY(check_rank(node, 0, 2, OPD_MAX_RANK - 1, error));
    if (groups < 1 || x->shape[1] % groups != 0) {
        return INVALID(error,
                       "num_groups is %" PRId64 "; expected a divisor of %" PRId64 " channels",
                       groups, x->shape[1]);
    }
    value_set_like(outputs[0], x);
    return check_parameters(node, 1, node->opset < 21 ? &groups : x->shape + 1, error);
}

/* Also RMSNormalization, whose result has the dtype of its scale. */
static opd_status infer_layer(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *x = node->inputs[0];
    opd_dtype stash = OPD_FLOAT32;
    int first = 0;

    TRY(check_dtype(node, 0, OPD_FLOAT_DTYPES, error));
    TRY(check_same_dtype(node, node_is(node, "RMSNormalization"), 2, OPD_FLOAT_DTYPES, error));
    TRY(check_axis(node, -1, &first, error));
    TRY(check_broadcasts_to(node, 1, x->rank, x->shape, error));
    TRY(check_broadcasts_to(node, 2, x->rank, x->shape, error));
    TRY(dtype_from_onnx(node_int(node, "stash_type", 1), &stash, error));
    if (!dtype_is_float(stash)) {
        return INVALID(error, "stash_type is %s; expected a floating type", opd_dtype_name(stash));
    }
    value_set(outputs[0], node->inputs[1]->dtype, x->rank, x->shape);
    for (size_t i = 1; i < node->output_count; i++) {
        value_set(outputs[i], stash, x->rank, x->shape);
        for (int axis = first; axis < x->rank; axis++) {
            outputs[i]->shape[axis] = 1;
        }
    }
    return OPD_OK;
}

static opd_status mean_variance_axes(const opd_node *node, uint32_t *axes, opd_error *error)
{
    static const int64_t usual[] = {0, 2, 3};
    struct int_list list = {0};

    TRY(node_int_list(node, "axes", NO_INPUT, &list, error));
    if (!list.present) {
        list = (struct int_list){true, COUNT_OF(usual), OPD_INT64, usual};
    }
    TRY(axes_normalize(&list, node->inputs[0]->rank, NULL, axes, error));
    *axes = list.count ? *axes : axes_from(node, 0);
    return OPD_OK;
}

static opd_status infer_mean_variance(const opd_node *node, opd_value *const *outputs,
                                      opd_error *error)
{
    uint32_t axes = 0;

    TRY(check_dtype(node, 0, OPD_FLOAT_DTYPES, error));
    value_set_like(outputs[0], node->inputs[0]);
    return mean_variance_axes(node, &axes, error);
}

static opd_status infer_lp(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    int64_t power = node_int(node, "p", 2);
    int axis = 0;

    if (power != 1 && power != 2) {
        return INVALID(error, "p is %" PRId64 "; expected 1 or 2", power);
    }
    TRY(check_dtype(node, 0, OPD_FLOAT_DTYPES, error));
    value_set_like(outputs[0], node->inputs[0]);
    return check_axis(node, -1, &axis, error);
}

static opd_status infer_local(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    if (node_int(node, "size", 0) < 1) {
        return INVALID(error, "size is %" PRId64 "; expected at least 1",
                       node_int(node, "size", 0));
    }
    TRY(check_dtype(node, 0, OPD_FLOAT_DTYPES, error));
    value_set_like(outputs[0], node->inputs[0]);
    return check_rank(node, 0, 2, OPD_MAX_RANK, error);
}

/* ---- Batch rules ---- */

static bool batch_channels(const opd_node *node, int64_t samples, const opd_batch *inputs,
                           opd_batch *outputs)
{
    (void)samples;
    return !batch_norm_trains(node) &&
           batch_along(node, per_channel(node) ? OPD_BIT(1) : axes_from(node, 1), inputs, outputs);
}

static bool batch_layer(const opd_node *node, int64_t samples, const opd_batch *inputs,
                        opd_batch *outputs)
{
    return inputs[0].kind == OPD_BATCH_AXIS && inputs[0].axis < node_axis(node, -1) &&
           batch_pointwise(node, samples, inputs, outputs);
}

static bool batch_mean_variance(const opd_node *node, int64_t samples, const opd_batch *inputs,
                                opd_batch *outputs)
{
    uint32_t axes = 0;

    (void)samples;
    return mean_variance_axes(node, &axes, NULL) == OPD_OK &&
           batch_along(node, axes, inputs, outputs);
}

static bool batch_lp(const opd_node *node, int64_t samples, const opd_batch *inputs,
                     opd_batch *outputs)
{
    (void)samples;
    return batch_along(node, OPD_BIT(node_axis(node, -1)), inputs, outputs);
}

/* ---- Kernels ---- */

static opd_status supports_normalization(const opd_call *call, opd_estimate *estimate,
                                         opd_error *error)
{
    (void)error;
    return estimate_plain(call, 8 * (double)value_count(call->node->inputs[0]), estimate);
}

static opd_status supports_local(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *x = call->node->inputs[0];
    double size = fmin((double)node_int(call->node, "size", 0), (double)x->shape[1]);

    (void)error;
    estimate_plain(call, (2 * size + 4) * (double)value_count(x), estimate);
    estimate->cost += 2 * COST_OF_FUNCTION * (double)value_count(x);
    return OPD_OK;
}

/* A parameter whose first axis is that of the channels, made to broadcast against the input. */
static opd_tensor along_channels(const opd_call *call, size_t input)
{
    opd_tensor parameter = *call->inputs[input];

    while (parameter.rank < call->inputs[0]->rank - 1) {
        parameter.shape[parameter.rank] = 1;
        parameter.strides[parameter.rank++] = 0;
    }
    return parameter;
}

static void apply_given(void *context, const struct row *rows)
{
    double epsilon = *(const double *)context;
    double values[5][ROW_MAX]; /* the node's inputs: x, scale, bias, mean and variance */

    for (size_t i = 0; i < COUNT_OF(values); i++) {
        row_load(&rows[i + 1], values[i]);
    }
    for (int64_t i = 0; i < rows[0].length; i++) {
        values[0][i] = (values[0][i] - values[3][i]) / sqrt(values[4][i] + epsilon) * values[1][i] +
                       values[2][i];
    }
    row_store(&rows[0], values[0]);
}

static void add_values(void *context, const struct row *rows)
{
    struct moments *moments = context;
    double values[ROW_MAX];

    row_load(&rows[X], values);
    for (int64_t i = 0; i < rows[X].length; i++) {
        moments->mean += values[i];
    }
}

/* A second pass, since the mean of squares less the squared mean cancels when the mean is large. */
static void add_distances(void *context, const struct row *rows)
{
    struct moments *moments = context;
    double values[ROW_MAX];

    row_load(&rows[X], values);
    for (int64_t i = 0; i < rows[X].length; i++) {
        double distance = values[i] - moments->mean;

        moments->sum += moments->absolute ? fabs(distance) : distance * distance;
    }
}

static void apply_moments(void *context, const struct row *rows)
{
    const struct moments *moments = context;
    double values[ROW_MAX];
    double scales[ROW_MAX];
    double biases[ROW_MAX];

    row_load(&rows[X], values);
    row_load(&rows[SCALE], scales);
    row_load(&rows[BIAS], biases);
    for (int64_t i = 0; i < rows[X].length; i++) {
        values[i] = (values[i] - moments->mean) / moments->divisor * scales[i] + biases[i];
    }
    row_store(&rows[Y], values);
}

static double divisor_of(const struct normalization *normalization, double sum, double count)
{
    switch (normalization->spread) {
    case DEVIATION_AFTER:
        return sqrt(sum / count) + normalization->epsilon;
    case L1_NORM:
        return sum == 0 ? 1 : sum;
    case L2_NORM:
        return sum == 0 ? 1 : sqrt(sum);
    default:
        return sqrt(sum / count + normalization->epsilon);
    }
}

static struct moments normalize_by_moments(const struct normalization *normalization,
                                           const opd_tensor *parts)
{
    const opd_tensor *tensors[] = {&parts[X], &parts[Y], &parts[SCALE], &parts[BIAS]};
    double count = (double)tensor_count(&parts[X]);
    struct moments moments = {.absolute = normalization->spread == L1_NORM};

    if (normalization->spread == DEVIATION || normalization->spread == DEVIATION_AFTER) {
        for_each_row(NULL, tensors, 1, add_values, &moments);
        moments.mean /= count;
    }
    for_each_row(NULL, tensors, 1, add_distances, &moments);
    moments.divisor = divisor_of(normalization, moments.sum, count);
    for_each_row(NULL, tensors, COUNT_OF(tensors), apply_moments, &moments);
    return moments;
}

static void normalize_part(void *context, const opd_tensor *parts, const int64_t *index,
                           size_t thread)
{
    struct moments moments = normalize_by_moments(context, parts);

    (void)index;
    (void)thread;
    if (parts[MEAN].data) {
        tensor_set(&parts[MEAN], 0, moments.mean);
    }
    if (parts[RECIPROCAL].data) {
        tensor_set(&parts[RECIPROCAL], 0, 1 / moments.divisor);
    }
}

/* `operands` holds X and Y, and SCALE and BIAS if there are any. */
static opd_status normalize(const opd_call *call, const opd_tensor **operands, uint32_t axes,
                            enum spread spread)
{
    float usual = spread == DEVIATION_AFTER ? 1e-9F : DEFAULT_EPSILON;
    struct normalization normalization = {spread, node_float(call->node, "epsilon", usual)};
    opd_tensor one = {.data = &(double){1}, .dtype = OPD_FLOAT64};
    opd_tensor zero = {.data = &(double){0}, .dtype = OPD_FLOAT64};
    const opd_tensor *all[OPERAND_COUNT] = {
        operands[X],
        operands[Y],
        operands[SCALE] ? operands[SCALE] : &one,
        operands[BIAS] ? operands[BIAS] : &zero,
        call->output_count > 1 ? call->outputs[1] : NULL,
        call->output_count > 2 ? call->outputs[2] : NULL,
    };

    for_each_part(call->host, all, OPERAND_COUNT, axes, normalize_part, &normalization);
    return OPD_OK;
}

static opd_status normalize_node(const opd_call *call, uint32_t axes, enum spread spread)
{
    const opd_tensor *operands[] = {call->inputs[0], call->outputs[0], call_input(call, 1),
                                    call_input(call, 2)};

    return normalize(call, operands, axes, spread);
}

/* The outputs after Y are the running mean and variance and then, as in ONNX Runtime, this batch's
 * mean and the reciprocal of its deviation. */
static void train_part(void *context, const opd_tensor *parts, const int64_t *index, size_t thread)
{
    const opd_call *call = context;
    struct normalization normalization = {DEVIATION,
                                          node_float(call->node, "epsilon", DEFAULT_EPSILON)};
    struct moments moments = normalize_by_moments(&normalization, parts);
    double momentum = node_float(call->node, "momentum", 0.9F);
    const double statistics[] = {moments.mean, moments.sum / (double)tensor_count(&parts[X]),
                                 moments.mean, 1 / moments.divisor};

    (void)thread;
    for (size_t i = 0; i + 1 < call->output_count; i++) {
        const opd_tensor *running = call->inputs[3 + i % 2];
        double past = tensor_get(running, tensor_offset(running, index + 1));

        tensor_set(call->outputs[i + 1], tensor_offset(call->outputs[i + 1], index + 1),
                   i < 2 ? past * momentum + statistics[i] * (1 - momentum) : statistics[i]);
    }
}

static opd_status run_batch(const opd_call *call, opd_error *error)
{
    double epsilon = node_float(call->node, "epsilon", DEFAULT_EPSILON);
    const opd_tensor given[] = {along_channels(call, 1), along_channels(call, 2),
                                along_channels(call, 3), along_channels(call, 4)};
    const opd_tensor *tensors[] = {call->outputs[0], call->inputs[0], &given[0],
                                   &given[1],        &given[2],       &given[3]};

    (void)error;
    if (batch_norm_trains(call->node)) {
        uint32_t axes =
            OPD_BIT(0) |
            (per_channel(call->node) && call->inputs[0]->rank > 2 ? axes_from(call->node, 2) : 0);

        for_each_part(call->host,
                      (const opd_tensor *[]){tensors[1], tensors[0], &given[0], &given[1]}, 4, axes,
                      train_part, (void *)call);
    } else {
        for_each_row(call->host, tensors, COUNT_OF(tensors), apply_given, &epsilon);
    }
    return OPD_OK;
}

static opd_status run_instance(const opd_call *call, opd_error *error)
{
    opd_tensor scale = along_channels(call, 1);
    opd_tensor bias = along_channels(call, 2);
    const opd_tensor *operands[] = {call->inputs[0], call->outputs[0], &scale, &bias};

    (void)error;
    return normalize(call, operands, axes_from(call->node, 2), DEVIATION);
}

static opd_status run_group(const opd_call *call, opd_error *error)
{
    int64_t groups = node_int(call->node, "num_groups", 1);
    opd_tensor scale = along_channels(call, 1);
    opd_tensor bias = along_channels(call, 2);
    const opd_tensor split[] = {tensor_split(call->inputs[0], 1, groups),
                                tensor_split(call->outputs[0], 1, groups),
                                tensor_split(&scale, 0, groups), tensor_split(&bias, 0, groups)};
    const opd_tensor *operands[] = {&split[X], &split[Y], &split[SCALE], &split[BIAS]};

    (void)error;
    return normalize(call, operands, axes_from(call->node, 1) << 1, DEVIATION);
}

static opd_status run_layer(const opd_call *call, opd_error *error)
{
    (void)error;
    return normalize_node(call, axes_from(call->node, node_axis(call->node, -1)),
                          node_is(call->node, "RMSNormalization") ? ROOT_MEAN_SQUARE : DEVIATION);
}

static opd_status run_mean_variance(const opd_call *call, opd_error *error)
{
    uint32_t axes = 0;

    TRY(mean_variance_axes(call->node, &axes, error));
    return normalize_node(call, axes, DEVIATION_AFTER);
}

static opd_status run_lp(const opd_call *call, opd_error *error)
{
    (void)error;
    return normalize_node(call, OPD_BIT(node_axis(call->node, -1)),
                          node_int(call->node, "p", 2) == 1 ? L1_NORM : L2_NORM);
}

static void local_part(void *context, const opd_tensor *parts, const int64_t *index, size_t thread)
{
    const opd_node *node = ((const opd_call *)context)->node;
    const opd_tensor *x = &parts[X];
    int64_t size = node_int(node, "size", 1);
    double alpha = node_float(node, "alpha", 1e-4F) / (double)size;
    double beta = node_float(node, "beta", 0.75F);
    double bias = node_float(node, "bias", 1);

    (void)index;
    (void)thread;
    for (int64_t channel = 0; channel < x->shape[1]; channel++) {
        int64_t first = channel - (size - 1) / 2;
        double sum = 0;

        for (int64_t i = first < 0 ? 0 : first; i <= channel + size / 2 && i < x->shape[1]; i++) {
            double value = tensor_get(x, i * x->strides[1]);

            sum += value * value;
        }
        tensor_set(&parts[Y], channel * parts[Y].strides[1],
                   tensor_get(x, channel * x->strides[1]) / pow(bias + alpha * sum, beta));
    }
}

static opd_status run_local(const opd_call *call, opd_error *error)
{
    (void)error;
    for_each_part(call->host, (const opd_tensor *[]){call->inputs[0], call->outputs[0]}, 2,
                  OPD_BIT(1), local_part, (void *)call);
    return OPD_OK;
}

#define LAYER_RULES ATTRIBUTES(INT("axis"), FLOAT("epsilon"), INT("stash_type"))

static const opd_operator operators[] = {
    {OPERATOR("BatchNormalization", 1, 0), ARITY(5, 5, 1, 5),
     ATTRIBUTES(FLOAT("epsilon"), FLOAT("momentum"), INT("training_mode"), INT("spatial"),
                INT("is_test"), INTS("consumed_inputs")),
     .infer = infer_batch, .batch = batch_channels},
    {OPERATOR("InstanceNormalization", 1, 0), ARITY(3, 3, 1, 1),
     ATTRIBUTES(FLOAT("epsilon"), INTS("consumed_inputs")), .infer = infer_instance,
     .batch = batch_images},
    {OPERATOR("GroupNormalization", 18, 0), ARITY(3, 3, 1, 1),
     ATTRIBUTES(FLOAT("epsilon"), REQUIRED(INT, "num_groups"), INT("stash_type")),
     .infer = infer_group, .batch = batch_images},
    {OPERATOR("LayerNormalization", 17, 0), ARITY(2, 3, 1, 3), LAYER_RULES, .infer = infer_layer,
     .batch = batch_layer},
    {OPERATOR("RMSNormalization", 23, 0), ARITY(2, 2, 1, 1), LAYER_RULES, .infer = infer_layer,
     .batch = batch_layer},
    {OPERATOR("MeanVarianceNormalization", 9, 0), ARITY(1, 1, 1, 1),
     ATTRIBUTES(INTS("axes"), FLOAT("epsilon")), .infer = infer_mean_variance,
     .batch = batch_mean_variance},
    {OPERATOR("LpNormalization", 1, 0), ARITY(1, 1, 1, 1), ATTRIBUTES(INT("axis"), INT("p")),
     .infer = infer_lp, .batch = batch_lp},
    {OPERATOR("LRN", 1, 0), ARITY(1, 1, 1, 1),
     ATTRIBUTES(FLOAT("alpha"), FLOAT("beta"), FLOAT("bias"), REQUIRED(INT, "size")),
     .infer = infer_local, .batch = batch_channels},
};

#define NORMALIZATION(op) KERNEL(op, strided_floats), THREADED, .supports = supports_normalization

static const opd_kernel kernels[] = {
    {NORMALIZATION("BatchNormalization"), .run = run_batch},
    {NORMALIZATION("InstanceNormalization"), .run = run_instance},
    {NORMALIZATION("GroupNormalization"), .run = run_group},
    {NORMALIZATION("LayerNormalization"), .run = run_layer},
    {NORMALIZATION("RMSNormalization"), .run = run_layer},
    {NORMALIZATION("MeanVarianceNormalization"), .run = run_mean_variance},
    {NORMALIZATION("LpNormalization"), .run = run_lp},
    {KERNEL("LRN", strided_floats), THREADED, .supports = supports_local, .run = run_local},
};

const opd_table normalization_table = TABLE(operators, kernels);

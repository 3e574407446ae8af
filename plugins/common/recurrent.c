#include "plugins/common/recurrent.h"

#include "plugins/common/arguments.h"

#include <inttypes.h>
#include <strings.h>

#define UNUSED NAN

static const struct {
    const char *name;
    float alpha; /* the defaults */
    float beta;
} gate_functions[] = {
    [GATE_SIGMOID] = {"Sigmoid", UNUSED, UNUSED},
    [GATE_TANH] = {"Tanh", UNUSED, UNUSED},
    [GATE_RELU] = {"Relu", UNUSED, UNUSED},
    [GATE_LEAKY_RELU] = {"LeakyRelu", 0.01F, UNUSED},
    [GATE_HARD_SIGMOID] = {"HardSigmoid", 0.2F, 0.5F},
    [GATE_THRESHOLDED_RELU] = {"ThresholdedRelu", 1, UNUSED},
    [GATE_AFFINE] = {"Affine", 1, 0},
    [GATE_SCALED_TANH] = {"ScaledTanh", 1, 1},
    [GATE_ELU] = {"Elu", 1, UNUSED},
    [GATE_SOFTSIGN] = {"Softsign", UNUSED, UNUSED},
    [GATE_SOFTPLUS] = {"Softplus", UNUSED, UNUSED},
};

/* Only the functions that have a parameter take one from its list. */
static float take_parameter(const opd_attribute *list, size_t *taken, float fallback)
{
    return !isnan(fallback) && list && *taken < list->count ? list->floats[(*taken)++] : fallback;
}

static opd_status read_functions(struct recurrent *layer, const opd_node *node, opd_error *error)
{
    const opd_attribute *names = node_attribute(node, "activations");
    size_t each = layer->kind == RECURRENT_RNN ? 1 : (size_t)layer->kind - 1;
    size_t needed = each * (size_t)layer->directions;
    size_t given = names ? names->count : 0;
    size_t alphas = 0;
    size_t betas = 0;

    /* RNN's default names two functions, even for one direction. */
    if (given != 0 && given != needed && !(each == 1 && given == 2)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "activations has %zu names; expected %zu",
                        given, needed);
    }
    for (size_t i = 0; i < needed; i++) {
        const char *usual = each > 1 && i % each == 0 ? "Sigmoid" : "Tanh";
        const char *name = given ? names->strings[i] : usual;
        size_t kind = 0;

        while (strcasecmp(gate_functions[kind].name, name) != 0) {
            if (++kind == COUNT_OF(gate_functions)) {
                return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "activation \"%.64s\" is unknown",
                                name);
            }
        }
        struct gate_function *function = &layer->functions[i / each][i % each];

        function->kind = (enum gate_function_kind)kind;
        function->alpha = take_parameter(node_attribute(node, "activation_alpha"), &alphas,
                                         gate_functions[kind].alpha);
        function->beta = take_parameter(node_attribute(node, "activation_beta"), &betas,
                                        gate_functions[kind].beta);
    }
    return OPD_OK;
}

static opd_status check_inputs(const struct recurrent *layer, const opd_node *node,
                               opd_error *error)
{
    int64_t directions = layer->directions;
    int64_t rows = layer->kind * layer->hidden;
    int64_t outer = layer->batch_first ? layer->samples : directions;
    int64_t inner = layer->batch_first ? directions : layer->samples;
    const opd_value expected[] = {
        [RECURRENT_W] = {"W", .rank = 3, .shape = {directions, rows, layer->inputs}},
        [RECURRENT_R] = {"R", .rank = 3, .shape = {directions, rows, layer->hidden}},
        [RECURRENT_BIAS] = {"B", .rank = 2, .shape = {directions, 2 * rows}},
        [RECURRENT_LENGTHS] = {"sequence_lens", .rank = 1, .shape = {layer->samples}},
        [RECURRENT_HIDDEN] = {"initial_h", .rank = 3, .shape = {outer, inner, layer->hidden}},
        [RECURRENT_CELL] = {"initial_c", .rank = 3, .shape = {outer, inner, layer->hidden}},
        [RECURRENT_PEEPHOLES] = {"P", .rank = 2, .shape = {directions, 3 * layer->hidden}},
    };

    for (size_t i = RECURRENT_W; i < COUNT_OF(expected); i++) {
        const opd_value *input = node_input(node, i);
        opd_dtype dtype = i == RECURRENT_LENGTHS ? OPD_INT32 : node->inputs[RECURRENT_X]->dtype;

        if (input && input->dtype != dtype) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s is %s; expected %s", expected[i].name,
                            opd_dtype_name(input->dtype), opd_dtype_name(dtype));
        }
        if (input && !value_same_shape(input, &expected[i])) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "the shape of %s does not fit %" PRId64 " direction(s), %" PRId64
                            " sample(s), %" PRId64 " inputs and a hidden size of %" PRId64,
                            expected[i].name, directions, layer->samples, layer->inputs,
                            layer->hidden);
        }
    }
    return OPD_OK;
}

opd_status recurrent_read(struct recurrent *layer, const opd_node *node, opd_error *error)
{
    static const char *const directions[] = {"forward", "reverse", "bidirectional", NULL};
    const opd_value *x = node->inputs[RECURRENT_X];
    bool batch_first = node_int(node, "layout", 0) != 0;
    int direction = 0;
    opd_status status = check_choice(node, "direction", directions, &direction, error);

    *layer = (struct recurrent){
        .kind = node_is(node, "LSTM")  ? RECURRENT_LSTM
                : node_is(node, "GRU") ? RECURRENT_GRU
                                       : RECURRENT_RNN,
        .directions = direction == 2 ? 2 : 1,
        .steps = x->shape[batch_first],
        .samples = x->shape[!batch_first],
        .inputs = x->shape[2],
        .hidden = node_int(node, "hidden_size", node->inputs[RECURRENT_R]->shape[2]),
        .reversed = direction != 0,
        .batch_first = batch_first,
        .linear_before_reset = node_int(node, "linear_before_reset", 0) != 0,
        .input_forget = node_int(node, "input_forget", 0) != 0,
        .clip = node_float(node, "clip", INFINITY),
    };
    if (status) {
        return status;
    }
    if (x->rank != 3 || !dtype_is_float(x->dtype)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "X is %s of rank %d; expected floats of rank 3", opd_dtype_name(x->dtype),
                        x->rank);
    }
    if (layer->hidden < 1 || layer->hidden > INT32_MAX) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "hidden_size is %" PRId64 "; expected 1 to %d",
                        layer->hidden, INT32_MAX);
    }
    if (!(layer->clip > 0)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "clip is %g; expected a positive number",
                        layer->clip);
    }
    status = read_functions(layer, node, error);
    return status ? status : check_inputs(layer, node, error);
}

opd_tensor recurrent_view(const struct recurrent *layer, const opd_tensor *tensor)
{
    opd_tensor view = *tensor;

    for (int axis = 0; layer->batch_first && axis < view.rank - 1; axis++) {
        view.shape[axis] = tensor->shape[(axis + 1) % (view.rank - 1)];
        view.strides[axis] = tensor->strides[(axis + 1) % (view.rank - 1)];
    }
    return view;
}

int64_t recurrent_length(const struct recurrent *layer, const opd_call *call, int64_t sample)
{
    const opd_tensor *lengths = call_input(call, RECURRENT_LENGTHS);

    return lengths ? ((const int32_t *)lengths->data)[sample * lengths->strides[0]] : layer->steps;
}

opd_status recurrent_check_lengths(const struct recurrent *layer, const opd_call *call,
                                   opd_error *error)
{
    for (int64_t sample = 0; sample < layer->samples; sample++) {
        int64_t length = recurrent_length(layer, call, sample);

        if (length < 0 || length > layer->steps) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "sequence_lens holds %" PRId64 "; expected 0 to %" PRId64, length,
                            layer->steps);
        }
    }
    return OPD_OK;
}

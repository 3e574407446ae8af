/* The shapes and attributes of RNN, GRU and LSTM, read from a node in one place for every plugin.
 */
#ifndef COMMON_RECURRENT_H
#define COMMON_RECURRENT_H

#include <opd/plugin.h>

enum recurrent_input {
    RECURRENT_X,
    RECURRENT_W,
    RECURRENT_R,
    RECURRENT_BIAS,
    RECURRENT_LENGTHS,
    RECURRENT_HIDDEN,
    RECURRENT_CELL,
    RECURRENT_PEEPHOLES,
};

/* Each is its number of gates. */
enum recurrent_kind {
    RECURRENT_RNN = 1,
    RECURRENT_GRU = 3,
    RECURRENT_LSTM = 4,
};

/* The order of the gates in the weights, and of the peepholes. */
enum {
    GRU_UPDATE,
    GRU_RESET,
    GRU_CANDIDATE,
};

enum {
    LSTM_INPUT,
    LSTM_OUTPUT,
    LSTM_FORGET,
    LSTM_CANDIDATE,
};

enum gate_function_kind {
    GATE_SIGMOID,
    GATE_TANH,
    GATE_RELU,
    GATE_LEAKY_RELU,
    GATE_HARD_SIGMOID,
    GATE_THRESHOLDED_RELU,
    GATE_AFFINE,
    GATE_SCALED_TANH,
    GATE_ELU,
    GATE_SOFTSIGN,
    GATE_SOFTPLUS,
};

struct gate_function {
    enum gate_function_kind kind;
    float alpha;
    float beta;
};

struct recurrent {
    enum recurrent_kind kind;
    int64_t directions;
    int64_t steps;
    int64_t samples;
    int64_t inputs;
    int64_t hidden;
    bool reversed; /* the last direction runs backwards */
    bool batch_first;
    bool linear_before_reset;
    bool input_forget;
    float clip;                           /* of the gates' sums; infinite if there is none */
    struct gate_function functions[2][3]; /* ONNX's f, g and h, for each direction */
};

/* Checks the attributes and the inputs' shapes, and reads no output, so it serves infer; after that
 * it cannot fail. */
opd_status recurrent_read(struct recurrent *layer, const opd_node *node, opd_error *error);

/* X, Y or a state with the samples on the last axis but one, whatever the layout. */
opd_tensor recurrent_view(const struct recurrent *layer, const opd_tensor *tensor);

/* Fails for a sequence length that is out of range. */
opd_status recurrent_check_lengths(const struct recurrent *layer, const opd_call *call,
                                   opd_error *error);
int64_t recurrent_length(const struct recurrent *layer, const opd_call *call, int64_t sample);

/* The place in its sequence of a sample's step. Steps past the end keep their places. */
static inline int64_t recurrent_place(const struct recurrent *layer, int64_t direction,
                                      int64_t step, int64_t length)
{
    bool backwards = layer->reversed && direction == layer->directions - 1;

    return backwards && step < length ? length - 1 - step : step;
}

static inline double recurrent_flops(const struct recurrent *layer)
{
    return 2.0 * (double)layer->directions * (double)layer->steps * (double)layer->samples *
           layer->kind * (double)layer->hidden * (double)(layer->inputs + layer->hidden);
}

#endif

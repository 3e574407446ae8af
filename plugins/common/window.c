#include "plugins/common/window.h"

#include "plugins/common/node.h"

#include <inttypes.h>

/* Attributes and a window's reach stay below this, so that positions never overflow. */
#define LIMIT INT32_MAX

enum auto_pad {
    NOTSET,
    VALID,
    SAME_UPPER,
    SAME_LOWER,
};

/* Leaves `values` alone if the attribute is absent. */
static opd_status read_list(int64_t *values, int count, int64_t least, const opd_node *node,
                            const char *name, opd_error *error)
{
    const opd_attribute *list = node_attribute(node, name);

    if (!list || list->count == 0) {
        return OPD_OK;
    }
    if (list->count != (size_t)count) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "%s has %zu values; expected %d for an input of rank %d", name, list->count,
                        count, node->inputs[0]->rank);
    }
    for (int i = 0; i < count; i++) {
        if (list->ints[i] < least || list->ints[i] > LIMIT) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "%s holds %" PRId64 "; expected %" PRId64 " to %d", name, list->ints[i],
                            least, LIMIT);
        }
        values[i] = list->ints[i];
    }
    return OPD_OK;
}

static opd_status read_channels(struct window *window, const opd_node *node, bool transposed,
                                opd_error *error)
{
    const opd_value *weights = node->inputs[1];
    const opd_value *bias = node_input(node, node_is(node, "DeformConv") ? 3 : 2);
    int64_t groups = node_int(node, "group", 1);
    int64_t channels = window->input_channels;

    if (weights->rank != window->rank + 2) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the weights have rank %d; expected %d, like the input", weights->rank,
                        window->rank + 2);
    }
    if (groups < 1 || groups > LIMIT || channels % groups != 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "group is %" PRId64 "; expected a divisor of the input's %" PRId64
                        " channels",
                        groups, channels);
    }
    if (transposed ? weights->shape[0] != channels : weights->shape[1] != channels / groups) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the input has %" PRId64 " channels, but the weights take %" PRId64
                        " in each of %" PRId64 " group(s)",
                        channels, transposed ? weights->shape[0] / groups : weights->shape[1],
                        groups);
    }
    if (weights->shape[0] % groups != 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "group is %" PRId64 "; expected a divisor of the %" PRId64
                        " output channels",
                        groups, weights->shape[0]);
    }
    window->groups = groups;
    window->output_channels = weights->shape[0];
    if (transposed && __builtin_mul_overflow(weights->shape[1], groups, &window->output_channels)) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "the output has too many channels");
    }
    if (bias && (bias->rank != 1 || bias->shape[0] != window->output_channels)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the bias has rank %d and %" PRId64 " elements; expected shape [%" PRId64
                        "]",
                        bias->rank, value_count(bias), window->output_channels);
    }
    return OPD_OK;
}

/* `weights` is NULL for a pool. */
static opd_status read_kernel(struct window *window, const opd_node *node, const opd_value *weights,
                              opd_error *error)
{
    int rank = window->rank;
    opd_status status = read_list(window->kernel, rank, 1, node, "kernel_shape", error);

    status = status ? status : read_list(window->stride, rank, 1, node, "strides", error);
    status = status ? status : read_list(window->dilation, rank, 1, node, "dilations", error);
    if (status) {
        return status;
    }
    for (int axis = 0; axis < rank; axis++) {
        int64_t stated = window->kernel[axis];
        int64_t size = weights ? weights->shape[axis + 2] : stated;

        if (stated != 0 && stated != size) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "kernel_shape has %" PRId64
                            " on axis %d, but the weights have %" PRId64,
                            stated, axis + 2, size);
        }
        if (size < 1 || size > LIMIT || (size - 1) * window->dilation[axis] >= LIMIT) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "the kernel has size %" PRId64 " and dilation %" PRId64
                            " on axis %d; expected it to span 1 to %d positions",
                            size, window->dilation[axis], axis + 2, LIMIT);
        }
        window->kernel[axis] = size;
    }
    return OPD_OK;
}

static opd_status read_pads(struct window *window, enum auto_pad *mode, const opd_node *node,
                            opd_error *error)
{
    const char *name = node_string(node, "auto_pad", "NOTSET");
    int64_t pads[2 * WINDOW_MAX_RANK] = {0};
    opd_status status = read_list(pads, 2 * window->rank, 0, node, "pads", error);

    if (status) {
        return status;
    }
    if (strcmp(name, "NOTSET") == 0 || name[0] == '\0') {
        *mode = NOTSET;
    } else if (strcmp(name, "VALID") == 0) {
        *mode = VALID;
    } else if (strcmp(name, "SAME_UPPER") == 0) {
        *mode = SAME_UPPER;
    } else if (strcmp(name, "SAME_LOWER") == 0) {
        *mode = SAME_LOWER;
    } else {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "auto_pad is \"%.64s\"; expected NOTSET, VALID, SAME_UPPER or SAME_LOWER",
                        name);
    }
    /* Old converters write both, and then auto_pad decides, as in ONNX Runtime's pools. */
    for (int axis = 0; *mode == NOTSET && axis < window->rank; axis++) {
        window->pad_begin[axis] = pads[axis];
        window->pad_end[axis] = pads[window->rank + axis];
    }
    return OPD_OK;
}

static int64_t reach(const struct window *window, int axis)
{
    return (window->kernel[axis] - 1) * window->dilation[axis] + 1;
}

static void split_pad(struct window *window, int axis, int64_t total, enum auto_pad mode)
{
    int64_t lesser = (total - (total & 1)) / 2;

    window->pad_begin[axis] = mode == SAME_UPPER ? lesser : total - lesser;
    window->pad_end[axis] = total - window->pad_begin[axis];
}

static opd_status size_forward(struct window *window, const opd_node *node, enum auto_pad mode,
                               opd_error *error)
{
    /* The specification gives VALID the same size in both rounding modes. */
    bool round_up = mode == NOTSET && node_int(node, "ceil_mode", 0) != 0;

    for (int axis = 0; axis < window->rank; axis++) {
        int64_t input = window->input[axis];
        int64_t stride = window->stride[axis];
        int64_t padded = input + window->pad_begin[axis] + window->pad_end[axis];
        int64_t room = padded - reach(window, axis) + (round_up ? stride - 1 : 0);
        int64_t output = room / stride + 1;

        if (mode == SAME_UPPER || mode == SAME_LOWER) {
            output = (input + stride - 1) / stride;
            int64_t total = (output - 1) * stride + reach(window, axis) - input;

            split_pad(window, axis, total > 0 ? total : 0, mode);
        } else if (room < 0) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "the kernel spans %" PRId64 " positions on axis %d, but the input has "
                            "%" PRId64 " with its padding",
                            reach(window, axis), axis + 2, padded);
        } else if (round_up && (output - 1) * stride >= input + window->pad_begin[axis]) {
            output--; /* the last window would start beyond the input */
        }
        window->output[axis] = output;
    }
    return OPD_OK;
}

static opd_status size_transposed(struct window *window, const opd_node *node, enum auto_pad mode,
                                  opd_error *error)
{
    const opd_attribute *stated = node_attribute(node, "output_shape");
    bool same = mode == SAME_UPPER || mode == SAME_LOWER;
    int rank = window->rank;
    /* Some exporters put the batch size and the channels in output_shape too. */
    int skip = stated && stated->count == (size_t)rank + 2 ? 2 : 0;
    int64_t shape[OPD_MAX_RANK] = {0};
    int64_t extra[WINDOW_MAX_RANK] = {0};
    opd_status status = read_list(extra, rank, 0, node, "output_padding", error);

    status = status ? status : read_list(shape, rank + skip, 1, node, "output_shape", error);
    if (status) {
        return status;
    }
    for (int axis = 0; axis < rank; axis++) {
        int64_t input = window->input[axis];
        int64_t stride = window->stride[axis];
        int64_t output = shape[skip + axis];

        if (extra[axis] >= stride && extra[axis] >= window->dilation[axis]) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "output_padding is %" PRId64
                            " on axis %d; expected less than the stride or the dilation",
                            extra[axis], axis + 2);
        }
        if (input > (INT64_C(1) << 48) / stride) {
            return OPD_FAIL(error, OPD_TOO_LARGE, "the output is too long on axis %d", axis + 2);
        }
        int64_t full = (input - 1) * stride + reach(window, axis) + extra[axis];

        if (same) {
            output = output ? output : input * stride;
            split_pad(window, axis, full - output, mode);
        } else if (output > full) {
            window->pad_begin[axis] = 0;
            window->pad_end[axis] = full - output;
        } else if (output) {
            split_pad(window, axis, full - output, mode);
        } else {
            output = full - window->pad_begin[axis] - window->pad_end[axis];
        }
        if (output < 1) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "the output would have size %" PRId64
                            " on axis %d; expected at least 1",
                            output, axis + 2);
        }
        window->output[axis] = output;
    }
    return OPD_OK;
}

opd_status window_read(struct window *window, const opd_node *node, opd_error *error)
{
    const opd_value *input = node->inputs[0];
    const opd_value *weights = node_input(node, 1);
    bool transposed = node_is(node, "ConvTranspose");
    bool global = strncmp(node->op, "Global", strlen("Global")) == 0;
    enum auto_pad mode = NOTSET;

    *window = (struct window){0};
    if (input->rank < 3) {
        return OPD_FAIL(
            error, OPD_INVALID_ARGUMENT,
            "the input has rank %d; expected batch, channels and at least one more axis",
            input->rank);
    }
    window->rank = input->rank - 2;
    window->groups = 1;
    window->input_channels = input->shape[1];
    window->output_channels = input->shape[1];
    for (int axis = 0; axis < window->rank; axis++) {
        window->input[axis] = input->shape[axis + 2];
        window->output[axis] = 1;
        window->kernel[axis] = global ? window->input[axis] : 0;
        window->stride[axis] = 1;
        window->dilation[axis] = 1;
    }
    if (global) {
        return OPD_OK;
    }

    opd_status status = weights ? read_channels(window, node, transposed, error) : OPD_OK;

    status = status ? status : read_kernel(window, node, weights, error);
    status = status ? status : read_pads(window, &mode, node, error);
    if (status) {
        return status;
    }
    return (transposed ? size_transposed : size_forward)(window, node, mode, error);
}

static void shift_in(int64_t *values, int count, int added, int64_t fill)
{
    memmove(values + added, values, (size_t)count * sizeof *values);
    for (int i = 0; i < added; i++) {
        values[i] = fill;
    }
}

void window_widen(struct window *window, int rank)
{
    int added = rank - window->rank;

    if (added <= 0) {
        return;
    }
    shift_in(window->input, window->rank, added, 1);
    shift_in(window->output, window->rank, added, 1);
    shift_in(window->kernel, window->rank, added, 1);
    shift_in(window->stride, window->rank, added, 1);
    shift_in(window->dilation, window->rank, added, 1);
    shift_in(window->pad_begin, window->rank, added, 0);
    shift_in(window->pad_end, window->rank, added, 0);
    window->rank = rank;
}

#include "plugins/reference/nn/window_taps.h"

/* Work follows the input's size, however large the kernel or the padding. */
int64_t taps_find(struct window_taps *taps, const struct window *window, const int64_t *pixel)
{
    taps->rank = window->rank;
    for (int axis = 0; axis < window->rank; axis++) {
        int64_t dilation = window->dilation[axis];
        int64_t start = pixel[axis] * window->stride[axis] - window->pad_begin[axis];
        int64_t first = start < 0 ? (dilation - 1 - start) / dilation : 0;
        int64_t end = (window->input[axis] - start + dilation - 1) / dilation;

        end = end < window->kernel[axis] ? end : window->kernel[axis];
        taps->count[axis] = end > first ? end - first : 0;
        taps->tap[axis] = first;
        taps->tap_step[axis] = 1;
        taps->input[axis] = start + first * dilation;
        taps->input_step[axis] = dilation;
    }
    return opd_shape_count(taps->rank, taps->count);
}

int64_t taps_find_transposed(struct window_taps *taps, const struct window *window,
                             const int64_t *pixel)
{
    *taps = (struct window_taps){.rank = window->rank};
    for (int axis = 0; axis < window->rank; axis++) {
        int64_t stride = window->stride[axis];

        for (int64_t tap = 0; tap < window->kernel[axis]; tap++) {
            int64_t spread = pixel[axis] + window->pad_begin[axis] - tap * window->dilation[axis];

            if (spread < 0 || spread % stride != 0 || spread / stride >= window->input[axis]) {
                continue;
            }
            if (taps->count[axis] == 0) {
                taps->tap[axis] = tap;
                taps->input[axis] = spread / stride;
            } else if (taps->count[axis] == 1) {
                taps->tap_step[axis] = tap - taps->tap[axis];
                taps->input_step[axis] = spread / stride - taps->input[axis];
            }
            taps->count[axis]++;
        }
    }
    return opd_shape_count(taps->rank, taps->count);
}

int64_t taps_input_offset(const struct window_taps *taps, const int64_t *index,
                          const int64_t *strides)
{
    int64_t offset = 0;

    for (int axis = 0; axis < taps->rank; axis++) {
        offset += (taps->input[axis] + index[axis] * taps->input_step[axis]) * strides[axis];
    }
    return offset;
}

int64_t taps_kernel_offset(const struct window_taps *taps, const int64_t *index,
                           const int64_t *strides)
{
    int64_t offset = 0;

    for (int axis = 0; axis < taps->rank; axis++) {
        offset += (taps->tap[axis] + index[axis] * taps->tap_step[axis]) * strides[axis];
    }
    return offset;
}

opd_status infer_windowed(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    uint32_t bytes = node_is(node, "MaxPool") ? OPD_BIT(OPD_INT8) | OPD_BIT(OPD_UINT8) : 0;
    struct window window;

    TRY(check_same_dtype(node, 0, 2, OPD_FLOAT_DTYPES | bytes, error));
    TRY(window_read(&window, node, error));
    value_set_like(outputs[0], node->inputs[0]);
    outputs[0]->shape[1] = window.output_channels;
    memcpy(outputs[0]->shape + 2, window.output, (size_t)window.rank * sizeof window.output[0]);
    return OPD_OK;
}

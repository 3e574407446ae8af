/* The taps of a convolution's or a pool's window that land on the input. */
#ifndef REFERENCE_NN_WINDOW_TAPS_H
#define REFERENCE_NN_WINDOW_TAPS_H

#include "plugins/common/window.h"
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

#define WINDOW_RULES INTS("pads"), STRING("auto_pad"), INTS("strides"), INTS("dilations")

/* On each axis, tap number i of `count` is kernel position tap + i * tap_step, and lies at input
 * position input + i * input_step. */
struct window_taps {
    int rank;
    int64_t count[WINDOW_MAX_RANK];
    int64_t tap[WINDOW_MAX_RANK];
    int64_t tap_step[WINDOW_MAX_RANK];
    int64_t input[WINDOW_MAX_RANK];
    int64_t input_step[WINDOW_MAX_RANK];
};

/* Each takes the spatial index of an output pixel, and returns the number of taps. */
int64_t taps_find(struct window_taps *taps, const struct window *window, const int64_t *pixel);
int64_t taps_find_transposed(struct window_taps *taps, const struct window *window,
                             const int64_t *pixel);

/* The offsets of a tap's input pixel and of its weights, given the strides of the spatial axes. */
int64_t taps_input_offset(const struct window_taps *taps, const int64_t *index,
                          const int64_t *strides);
int64_t taps_kernel_offset(const struct window_taps *taps, const int64_t *index,
                           const int64_t *strides);

/* Output 0 of any such operator. */
opd_status infer_windowed(const opd_node *node, opd_value *const *outputs, opd_error *error);

#endif

/* What the convolution kernels share. All are channels-last, and see every window as 3-D. */
#ifndef SIMD_CONV_H
#define SIMD_CONV_H

#include "plugins/common/window.h"
#include "plugins/simd/arithmetic.h"
#include "plugins/simd/epilogue.h"
#include "plugins/simd/tables.h"

enum {
    DEPTH,
    HEIGHT,
    WIDTH,
    AXES
};

struct conv {
    struct window window;
    int64_t samples;
    int64_t taps;
    int64_t run; /* taps whose pixels lie one after another, and are one tap to the product */
    int64_t input_pixels; /* of one sample */
    int64_t output_pixels;
    int64_t group_inputs; /* channels */
    int64_t group_outputs;
    struct epilogue epilogue;
};

#define FLOATS(...)                                                                                \
    {                                                                                              \
        .dtypes = OPD_BIT(OPD_FLOAT32), __VA_ARGS__                                                \
    }
#define ELEMENTS(...) FLOATS(.held = HELD_AS_ELEMENT, __VA_ARGS__)
#define EITHER(...) FLOATS(.held = HELD_AS_EITHER, __VA_ARGS__)
#define PACKED FLOATS(.flags = OPD_OPERAND_PACKED)
#define PIXELS_WITH(with)                                                                          \
    ELEMENTS(.layout = OPD_LAYOUT_CHANNELS_LAST, .density = OPD_PITCHED, .flags = (with))
#define PIXELS PIXELS_WITH(0)
#define EITHER_PIXELS EITHER(.layout = OPD_LAYOUT_CHANNELS_LAST, .density = OPD_PITCHED)

/* The fields that all these kernels have in common. Packings and bindings are single allocations.
 */
#define PACKING_KERNEL                                                                             \
    .size = sizeof(opd_kernel), .cpu_features = LEVEL_FEATURES, .release = host_free,              \
    .unbind = host_free

#define CONV_FUSES " [Add bias] [Add] [activation] [Add]"

static inline void host_free(const opd_host *host, void *memory)
{
    host->free(host, memory);
}

/* Set call->packing to zeroed floats, and call->binding to a copy of `binding`. */
#define packing_new LEVEL(packing_new)
opd_status packing_new(opd_call *call, int64_t floats, opd_error *error);
#define binding_new LEVEL(binding_new)
opd_status binding_new(opd_call *call, const void *binding, size_t size, opd_error *error);

/* Refuses an empty input and more than three spatial axes. The epilogue is left as none. */
#define conv_read_node LEVEL(conv_read_node)
opd_status conv_read_node(struct conv *conv, const opd_node *node, opd_error *error);

/* For a region from conv_claim(). */
#define conv_read LEVEL(conv_read)
opd_status conv_read(struct conv *conv, const opd_call *call, opd_error *error);

#define conv_claim LEVEL(conv_claim)
void conv_claim(const opd_kernel *kernel, const opd_node *node, opd_offer *offer);

/* Whether each output pixel comes from the same pixel of the input alone. */
#define conv_is_pointwise LEVEL(conv_is_pointwise)
bool conv_is_pointwise(const struct conv *conv);

/* Fills the estimate from the nanoseconds of arithmetic and the floats in the packing. */
#define conv_estimate LEVEL(conv_estimate)
void conv_estimate(const struct conv *conv, double arithmetic, double packed,
                   opd_estimate *estimate);

/* Adds both biases of `count` channels, from `first` on, to `to`. */
#define conv_add_bias LEVEL(conv_add_bias)
void conv_add_bias(const opd_call *call, int64_t first, int64_t count, float *to);

/* Sets table[tap * count + i] to the input pixel that output pixel first + i takes for each tap, or
 * to `zeros` for padding. Pixels are counted through all samples. */
#define conv_index LEVEL(conv_index)
void conv_index(const struct conv *conv, const element *input, int64_t pitch, const void *zeros,
                int64_t first, int64_t count, const void **table);

static inline bool is_narrow(const opd_tensor *tensor)
{
    return BFLOAT16 && tensor->dtype == OPD_BFLOAT16;
}

static inline int64_t pixel_pitch(const opd_tensor *tensor)
{
    return tensor->strides[tensor->rank - 1];
}

/* `residual` may be NULL. */
static inline struct target pixel_target(const opd_tensor *output, const opd_tensor *residual)
{
    return (struct target){
        .output = output->data,
        .pitch = pixel_pitch(output),
        .residual = residual ? residual->data : NULL,
        .residual_pitch = residual ? pixel_pitch(residual) : 0,
        .narrow = is_narrow(output),
    };
}

static inline struct target conv_target(const opd_call *call)
{
    return pixel_target(call->outputs[0], call_input(call, TAIL_INPUT_RESIDUAL));
}

/* Where `tap` of output position `at` lies in the input; perhaps outside it. */
static inline int64_t tap_position(const struct window *window, int axis, int64_t at, int64_t tap)
{
    return at * window->stride[axis] + tap * window->dilation[axis] - window->pad_begin[axis];
}

static inline bool is_inside(int64_t position, int64_t size)
{
    return (uint64_t)position < (uint64_t)size;
}

/* Arithmetic and memory traffic overlap, but not fully. */
static inline double overlapped(double arithmetic, double floats)
{
    double traffic = floats * sizeof(float) / PEAK_BYTES;

    return arithmetic > traffic ? arithmetic + traffic / 4 : traffic + arithmetic / 4;
}

/* Bytes rounded up so that the next part of a workspace is aligned. */
static inline int64_t aligned_bytes(int64_t count, size_t size)
{
    return round_up(count * (int64_t)size, OPD_ALIGNMENT);
}

#endif

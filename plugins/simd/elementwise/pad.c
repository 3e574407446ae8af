/* Pad, in every mode. The axes are taken in memory order: a run is the innermost, and an item is
 * all runs along the next. */
#include "plugins/common/pad.h"

#include "plugins/common/element.h"
#include "plugins/simd/core/parallel_for.h"

#define CONSTANT (-1)

struct padding {
    struct parallel_for work;
    int rank;
    float value; /* unless input 2 gives it */
    int64_t sizes[OPD_MAX_RANK];
    int64_t strides[OPD_MAX_RANK];
    const int64_t *sources[OPD_MAX_RANK]; /* an offset in the input, or CONSTANT, per position */
    int64_t copy_start;                   /* the part of a run that is a plain copy */
    int64_t copy_end;
    int64_t tables[];
};

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *output = call->node->outputs[0];

    if (output->rank < 2 || value_count(call->node->inputs[0]) == 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the input is empty, or has a rank below 2");
    }
    double run = (double)output->shape[call_axis_at(call, output->rank - 1)];

    memory_bound_estimate(call, (double)value_count(output) * (1 + 8 * LANES / run), estimate);
    estimate->flops = 0;
    return OPD_OK;
}

static void pad_run(const struct padding *padding, float *to, const float *from, float value)
{
    const int64_t *sources = padding->sources[padding->rank - 1];
    int64_t length = padding->sizes[padding->rank - 1];

    if (!from) {
        for (int64_t i = 0; i < length; i += LANES) {
            vec_store_up_to(to + i, vec_splat(value), length - i);
        }
        return;
    }
    for (int64_t i = 0; i < length;) {
        if (i == padding->copy_start) {
            copy_floats(to + i, from + sources[i], padding->copy_end - i);
            i = padding->copy_end;
        } else {
            to[i] = sources[i] == CONSTANT ? value : from[sources[i]];
            i++;
        }
    }
}

static void pad_byte_run(const struct padding *padding, uint8_t *to, const uint8_t *from,
                         uint8_t value)
{
    const int64_t *sources = padding->sources[padding->rank - 1];
    int64_t length = padding->sizes[padding->rank - 1];

    if (!from) {
        memset(to, value, (size_t)length);
        return;
    }
    for (int64_t i = 0; i < length;) {
        if (i == padding->copy_start) {
            memcpy(to + i, from + sources[i], (size_t)(padding->copy_end - i));
            i = padding->copy_end;
        } else {
            to[i] = sources[i] == CONSTANT ? value : from[sources[i]];
            i++;
        }
    }
}

static void pad_lines(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct padding *padding = call->binding;
    const opd_tensor *given = call_input(call, 2);
    float value = given && tensor_count(given) > 0 ? (float)tensor_get(given, 0) : padding->value;
    int64_t size = (int64_t)opd_dtype_size(call->outputs[0]->dtype);
    int across = padding->rank - 2;

    (void)thread;
    for (int64_t item = first; item < end; item++) {
        const uint8_t *from = call->inputs[0]->data;
        uint8_t *to = call->outputs[0]->data;
        int64_t rest = item;

        for (int place = across; place-- > 0; rest /= padding->sizes[place]) {
            int64_t at = rest % padding->sizes[place];
            int64_t source = padding->sources[place][at];

            from = from && source != CONSTANT ? from + source * size : NULL;
            to += at * padding->strides[place] * size;
        }
        for (int64_t at = 0; at < padding->sizes[across]; at++) {
            int64_t source = padding->sources[across][at];
            void *run = to + at * padding->strides[across] * size;
            const void *original = from && source != CONSTANT ? from + source * size : NULL;

            if (size == 1) {
                pad_byte_run(padding, run, original, (uint8_t)real_to_int(value, 0, UINT8_MAX));
            } else {
                pad_run(padding, run, original, value);
            }
        }
    }
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_tensor *output = call->outputs[0];
    struct padding plan = {.rank = output->rank, .value = node_float(call->node, "value", 0)};
    size_t positions = 0;
    struct pad pad;
    opd_status status = pad_read(&pad, call->node, error);

    if (status) {
        return status;
    }
    for (int place = 0; place < plan.rank; place++) {
        plan.sizes[place] = output->shape[call_axis_at(call, place)];
        plan.strides[place] = output->strides[call_axis_at(call, place)];
        positions += plan.sizes[place];
    }
    int inner = call_axis_at(call, plan.rank - 1);
    plan.copy_start = most(pad.begin[inner], 0);
    plan.copy_end = pad.output[inner] - most(pad.end[inner], 0);
    if (plan.copy_end <= plan.copy_start) {
        plan.copy_start = -1;
    }
    plan.work = parallel_for_new(call, opd_shape_count(plan.rank - 2, plan.sizes), pad_lines);
    status = parallel_for_bind(call, &plan, sizeof plan, positions * sizeof(int64_t), error);
    if (status) {
        return status;
    }
    struct padding *padding = call->binding;
    int64_t *next = padding->tables;
    for (int place = 0; place < plan.rank; place++) {
        int axis = call_axis_at(call, place);

        padding->sources[place] = next;
        for (int64_t at = 0; at < plan.sizes[place]; at++) {
            int64_t source = pad_source(&pad, axis, at);

            *next++ = source < 0 ? CONSTANT : source * call->inputs[0]->strides[axis];
        }
    }
    return OPD_OK;
}

static const opd_signature signatures[] = {
    {INPUTS(BYTE_PIXELS, ANY_VIEW, DENSE, ANY_VIEW), OUTPUTS(BYTE_PIXELS)},
    {INPUTS(PIXELS, ANY_VIEW, DENSE, ANY_VIEW), OUTPUTS(PIXELS)},
    {INPUTS(ROWS, ANY_VIEW, DENSE, ANY_VIEW), OUTPUTS(ROWS)},
};

static const opd_kernel kernels[] = {
    {
        PARALLEL_KERNEL("pad", "Pad"),
        SIGNATURES(signatures),
        .supports = supports,
        .bind = bind,
        .run = parallel_for_run,
    },
};

DEFINE_TABLE(pad, kernels);

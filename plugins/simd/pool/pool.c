/* MaxPool and AveragePool, channels-last. An item is one line of the output. */
#include "plugins/simd/pool/pool.h"

#include <math.h>

#define BLOCK 4 /* vectors of channels at a time */

/* The taps of one output pixel. */
struct box {
    int64_t counts[AXES];
    int64_t steps[AXES];
    float scale;
};

opd_status pool_read_window(struct window *window, const opd_node *node, opd_error *error)
{
    if (node->output_count > 1) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it gives no indices");
    }
    if (node->inputs[0]->rank > AXES + 2 || value_count(node->inputs[0]) == 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the input is empty, or has a rank above 5");
    }
    opd_status status = window_read(window, node, error);
    if (!status) {
        window_widen(window, AXES);
    }
    return status;
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct window window;

    if (pool_read_window(&window, call->node, error)) {
        return OPD_UNSUPPORTED;
    }
    double taps = (double)value_count(call->node->outputs[0]);
    double lanes = (double)round_up(window.input_channels, LANES) / (double)window.input_channels;

    for (int axis = 0; axis < AXES; axis++) {
        taps *= (double)least(window.kernel[axis], window.input[axis]);
    }
    memory_bound_estimate(call, taps * lanes * (node_is(call->node, "MaxPool") ? 3 : 1), estimate);
    estimate->flops = taps;
    return OPD_OK;
}

INLINE void pool_block(bool maximum, int vectors, const struct box *box, const element *from,
                       element *to, int64_t left)
{
    vec results[BLOCK];

    UNROLL
    for (int i = 0; i < vectors; i++) {
        results[i] = vec_splat(maximum ? -INFINITY : 0);
    }
    for (int64_t z = 0; z < box->counts[DEPTH]; z++) {
        for (int64_t y = 0; y < box->counts[HEIGHT]; y++) {
            const element *line = from + z * box->steps[DEPTH] + y * box->steps[HEIGHT];

            for (int64_t x = 0; x < box->counts[WIDTH]; x++) {
                UNROLL
                for (int i = 0; i < vectors; i++) {
                    vec tap = vec_read(line + x * box->steps[WIDTH] + i * LANES);

                    results[i] = maximum ? vec_max(results[i], tap) : results[i] + tap;
                }
            }
        }
    }
    UNROLL
    for (int i = 0; i < vectors; i++) {
        vec_write_up_to(to + i * LANES, maximum ? results[i] : results[i] * box->scale,
                        vectors > 1 ? LANES : left);
    }
}

INLINE void pool_lines(bool maximum, const opd_call *call, int64_t first, int64_t end)
{
    const struct pool_plan *pool = call->binding;
    const struct window *window = &pool->window;
    const int64_t *input = window->input;
    const int64_t *output = window->output;
    const struct pool_span *columns = pool->spans + output[DEPTH] + output[HEIGHT];
    int64_t channels = window->input_channels;
    int64_t pitch = pixel_pitch(call->inputs[0]);
    int64_t output_pitch = pixel_pitch(call->outputs[0]);
    struct box box = {.steps = {window->dilation[DEPTH] * input[HEIGHT] * input[WIDTH] * pitch,
                                window->dilation[HEIGHT] * input[WIDTH] * pitch,
                                window->dilation[WIDTH] * pitch}};

    for (int64_t line = first; line < end; line++) {
        int64_t plane = line / output[HEIGHT];
        const struct pool_span *z = &pool->spans[plane % output[DEPTH]];
        const struct pool_span *y = &pool->spans[output[DEPTH] + line % output[HEIGHT]];
        int64_t row = (plane / output[DEPTH] * input[DEPTH] + z->first) * input[HEIGHT] + y->first;
        const element *start = (const element *)call->inputs[0]->data + row * input[WIDTH] * pitch;
        element *to = (element *)call->outputs[0]->data + line * output[WIDTH] * output_pitch;

        box.counts[DEPTH] = z->count;
        box.counts[HEIGHT] = y->count;
        for (int64_t x = 0; x < output[WIDTH]; x++, to += output_pitch) {
            const element *from = start + columns[x].first * pitch;
            int64_t i = 0;

            box.counts[WIDTH] = columns[x].count;
            box.scale = maximum ? 1 : 1 / (z->divisor * y->divisor * columns[x].divisor);
            for (; i + BLOCK * LANES <= channels; i += BLOCK * LANES) {
                pool_block(maximum, BLOCK, &box, from + i, to + i, 0);
            }
            for (; i < channels; i += LANES) {
                pool_block(maximum, 1, &box, from + i, to + i, channels - i);
            }
        }
    }
}

static void maximum_lines(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    (void)thread;
    pool_lines(true, call, first, end);
}

static void average_lines(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    (void)thread;
    pool_lines(false, call, first, end);
}

/* How many taps of output position `at` lie before input position `limit`. */
static int64_t taps_before(const struct window *window, int axis, int64_t at, int64_t limit)
{
    int64_t distance = most(0, limit - tap_position(window, axis, at, 0));

    return least(divide_up(distance, window->dilation[axis]), window->kernel[axis]);
}

static struct pool_span find_span(const struct window *window, int axis, int64_t at,
                                  bool counts_pads)
{
    int64_t size = window->input[axis];
    int64_t skipped = taps_before(window, axis, at, 0);
    int64_t count = taps_before(window, axis, at, size) - skipped;
    int64_t padded = taps_before(window, axis, at, size + window->pad_end[axis]);

    return (struct pool_span){count ? tap_position(window, axis, at, skipped) : 0, count,
                              (float)(counts_pads ? padded : count)};
}

opd_status pool_bind(opd_call *call, parallel_for_task *task, size_t extra, opd_error *error)
{
    struct pool_plan plan;
    const int64_t *output = plan.window.output;
    bool counts_pads = node_int(call->node, "count_include_pad", 0) != 0;
    opd_status status = pool_read_window(&plan.window, call->node, error);

    if (status) {
        return status;
    }
    plan.work =
        parallel_for_new(call, call->inputs[0]->shape[0] * output[DEPTH] * output[HEIGHT], task);
    size_t spans = output[DEPTH] + output[HEIGHT] + output[WIDTH];
    status = parallel_for_bind(call, &plan, sizeof plan, spans * sizeof(struct pool_span) + extra,
                               error);
    if (status) {
        return status;
    }
    struct pool_plan *pool = call->binding;
    struct pool_span *span = pool->spans;
    for (int axis = 0; axis < AXES; axis++) {
        for (int64_t at = 0; at < output[axis]; at++) {
            *span++ = find_span(&plan.window, axis, at, counts_pads);
        }
        /* A dilation that reaches past the input is never a step, and could overflow as one. */
        pool->window.dilation[axis] = least(plan.window.dilation[axis], plan.window.input[axis]);
    }
    pool->extra = span;
    return OPD_OK;
}

static opd_status bind(opd_call *call, opd_error *error)
{
    return pool_bind(call, node_is(call->node, "MaxPool") ? maximum_lines : average_lines, 0,
                     error);
}

static const opd_signature signatures[] = {{INPUTS(PIXELS), OUTPUTS(PIXELS)}};

#define POOL(op)                                                                                   \
    {                                                                                              \
        PARALLEL_KERNEL(WITH_DTYPE("pool"), op), SIGNATURES(signatures),                           \
            .supports = supports, .bind = bind, .run = parallel_for_run                            \
    }

static const opd_kernel kernels[] = {POOL("MaxPool"), POOL("AveragePool")};

DEFINE_TABLE(pool, kernels);

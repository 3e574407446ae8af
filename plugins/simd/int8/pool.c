/* MaxPool on bytes, and averages of quantised tensors, channels-last. Their sums are exact. */
#include "plugins/simd/pool/pool.h"

#include "plugins/common/arguments.h"
#include "plugins/simd/int8/epilogue.h"

#define MOST_TAPS (INT32_MAX / UINT8_MAX) /* of an average's window */
#define CHUNK 1024                        /* pixels of a global average, at most */

/* For `taps` elements that are summed. */
static opd_status estimate_average(const opd_call *call, double taps, opd_estimate *estimate)
{
    const struct int8_level *level = int8_level(call->host);
    int64_t channels = call->node->inputs[0]->shape[1];
    double lanes = (double)round_up(channels, level->lanes) / (double)channels;
    struct quantized quantized;

    (void)quantized_read(&quantized, call->region, NULL);
    return int8_memory_bound_estimate(
        call,
        lanes * (int8_vector_cost(level, taps, 3) + (double)value_count(call->node->outputs[0]) *
                                                        int8_epilogue_cost(level, &quantized)),
        estimate);
}

/* ---- Windows ---- */

static bool is_maximum(const opd_call *call)
{
    return call->kernel->claim == NULL;
}

static opd_status supports_window(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const struct int8_level *level = int8_level(call->host);
    struct window window;
    double taps = 1;

    if (pool_read_window(&window, call->node, error)) {
        return OPD_UNSUPPORTED;
    }
    for (int axis = 0; axis < AXES; axis++) {
        taps *= (double)least(window.kernel[axis], window.input[axis]);
    }
    if (taps > MOST_TAPS) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "a window has over %d elements", MOST_TAPS);
    }
    taps *= (double)value_count(call->node->outputs[0]);
    if (!is_maximum(call)) {
        return estimate_average(call, taps, estimate);
    }
    taps *=
        (double)round_up(window.input_channels, 4L * level->lanes) / (double)window.input_channels;
    return int8_memory_bound_estimate(call, int8_vector_cost(level, taps, 1), estimate);
}

/* One line of the output. */
struct line {
    const struct pool_span *columns;
    const uint8_t *input;
    int64_t pitch;
    struct int8_box box;
    float divisor;
};

static struct line find_line(const opd_call *call, int64_t index)
{
    const struct pool_plan *pool = call->binding;
    const int64_t *input = pool->window.input;
    const int64_t *output = pool->window.output;
    const int64_t *dilation = pool->window.dilation;
    int64_t pitch = pixel_pitch(call->inputs[0]);
    int64_t plane = index / output[HEIGHT];
    const struct pool_span *z = &pool->spans[plane % output[DEPTH]];
    const struct pool_span *y = &pool->spans[output[DEPTH] + index % output[HEIGHT]];
    int64_t row = (plane / output[DEPTH] * input[DEPTH] + z->first) * input[HEIGHT] + y->first;

    return (struct line){
        .columns = pool->spans + output[DEPTH] + output[HEIGHT],
        .input = (const uint8_t *)call->inputs[0]->data + row * input[WIDTH] * pitch,
        .pitch = pitch,
        .box = {{z->count, y->count},
                {dilation[DEPTH] * input[HEIGHT] * input[WIDTH] * pitch,
                 dilation[HEIGHT] * input[WIDTH] * pitch, dilation[WIDTH] * pitch}},
        .divisor = z->divisor * y->divisor,
    };
}

static void maximum_lines(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct window *window = &((const struct pool_plan *)call->binding)->window;
    const struct int8_row_ukernels *rows = int8_level(call->host)->rows;
    int64_t pitch = pixel_pitch(call->outputs[0]);
    uint8_t *to = (uint8_t *)call->outputs[0]->data + first * window->output[WIDTH] * pitch;

    (void)thread;
    for (int64_t index = first; index < end; index++) {
        struct line line = find_line(call, index);

        for (int64_t x = 0; x < window->output[WIDTH]; x++, to += pitch) {
            line.box.counts[WIDTH] = line.columns[x].count;
            rows->maximum(to, line.input + line.columns[x].first * line.pitch, &line.box,
                          window->input_channels);
        }
    }
}

static void average_pixel(const void *context, const struct int8_target *target, float *to,
                          int64_t x, int64_t channel, int64_t channels)
{
    const struct line *line = context;
    struct quantization input = target->quantized->input;
    struct int8_box box = line->box;

    box.counts[WIDTH] = line->columns[x].count;
    target->level->rows->average(to, line->input + line->columns[x].first * line->pitch + channel,
                                 &box, channels,
                                 (int32_t)opd_shape_count(AXES, box.counts) * input.zero_point,
                                 input.scale / (line->divisor * line->columns[x].divisor));
}

static void average_lines(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct pool_plan *pool = call->binding;
    int64_t width = pool->window.output[WIDTH];
    struct int8_target whole = int8_target_new(call, pool->extra, pixel_pitch, NULL);

    (void)thread;
    for (int64_t index = first; index < end; index++) {
        struct line line = find_line(call, index);
        struct int8_target target = int8_target_at(&whole, index * width, 1, 0);

        int8_finish_pixels(&target, width, pool->window.input_channels, average_pixel, &line);
    }
}

static opd_status bind_window(opd_call *call, opd_error *error)
{
    if (is_maximum(call)) {
        return pool_bind(call, maximum_lines, 0, error);
    }
    opd_status status = pool_bind(call, average_lines, sizeof(struct quantized), error);

    return status ? status
                  : quantized_read(((struct pool_plan *)call->binding)->extra, call->region, error);
}

/* ---- Whole images. Threads sum chunks of pixels, whose length depends on the shape alone. ---- */

struct global {
    struct parallel_for work;
    struct quantized quantized;
    int64_t channels;
    int64_t pixels;
    int64_t chunks; /* of one sample */
    int64_t pitch;  /* of their sums */
};

static opd_status supports_global(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *x = call->node->inputs[0];
    uint32_t spatial = (OPD_BIT(x->rank) - 1) & ~3U;
    uint32_t axes = spatial;

    if (node_is(call->node, "ReduceMean")) {
        (void)reduce_axes(call->node, &axes, NULL);
    }
    if (x->rank < 3 || axes != spatial || value_count(x) == 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it reduces the spatial axes of an image");
    }
    return estimate_average(call, (double)value_count(x), estimate);
}

static void sum_chunks(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct global *global = call->binding;
    int64_t pitch = pixel_pitch(call->inputs[0]);

    (void)thread;
    for (int64_t item = first; item < end; item++) {
        int64_t start = part_start(global->pixels, global->chunks, item % global->chunks);
        int64_t count =
            part_start(global->pixels, global->chunks, item % global->chunks + 1) - start;

        int8_level(call->host)
            ->rows->average((float *)call->workspace + item * global->pitch,
                            (const uint8_t *)call->inputs[0]->data +
                                (item / global->chunks * global->pixels + start) * pitch,
                            &(struct int8_box){{1, 1, count}, {0, 0, pitch}}, global->channels,
                            (int32_t)count * global->quantized.input.zero_point, 1);
    }
}

static void average_sample(const void *context, const struct int8_target *target, float *to,
                           int64_t sample, int64_t channel, int64_t channels)
{
    const opd_call *call = context;
    const struct global *global = call->binding;
    const float *sums =
        (float *)call->workspace + sample * global->chunks * global->pitch + channel;
    float scale = target->quantized->input.scale / (float)global->pixels;

    for (int64_t i = 0; i < channels; i += LANES) {
        vec sum = vec_zero();

        for (int64_t chunk = 0; chunk < global->chunks; chunk++) {
            sum += vec_load(sums + chunk * global->pitch + i);
        }
        vec_store(to + i, sum * scale);
    }
}

static opd_status bind_global(opd_call *call, opd_error *error)
{
    const opd_tensor *x = call->inputs[0];
    struct global global = {.channels = x->shape[1],
                            .pixels = opd_shape_count(x->rank - 2, x->shape + 2),
                            .pitch = round_up(x->shape[1], INT8_MOST_LANES)};

    (void)quantized_read(&global.quantized, call->region, NULL);
    global.chunks = least(global.pixels, round_up(divide_up(global.pixels, CHUNK), 2));
    global.work = parallel_for_new(call, x->shape[0] * global.chunks, sum_chunks);
    call->workspace_bytes = global.work.items * global.pitch * sizeof(float);
    return binding_new(call, &global, sizeof global, error);
}

static opd_status run_global(const opd_call *call, opd_error *error)
{
    const struct global *global = call->binding;
    struct int8_target target = int8_target_new(call, &global->quantized, channel_pitch, NULL);

    (void)error;
    parallel_for_execute(call, &global->work);
    int8_finish_pixels(&target, call->inputs[0]->shape[0], global->channels, average_sample, call);
    return OPD_OK;
}

static const opd_signature bytes[] = {
    {INPUTS({QUANTIZED_ELEMENTS, AS_PIXELS}), OUTPUTS({QUANTIZED_ELEMENTS, AS_PIXELS})}};

static const opd_signature averaged[] = {
    {INPUTS({QUANTIZED_ELEMENTS, AS_PIXELS}), OUTPUTS({QUANTIZED_OR_FLOAT, AS_PIXELS})},
};

#define WINDOW(op)                                                                                 \
    PARALLEL_KERNEL("pool_int8", op), .supports = supports_window, .bind = bind_window,            \
                                      .run = parallel_for_run
#define GLOBAL(op)                                                                                 \
    PARALLEL_KERNEL("reduce_int8", op), .supports = supports_global, .bind = bind_global,          \
                                        .run = run_global
#define AVERAGE(how, op)                                                                           \
    {                                                                                              \
        how(op), SIGNATURES(averaged), .fuses = op INT8_STAGES_FUSES, .claim = int8_claim_unary    \
    }

static const opd_kernel kernels[] = {
    {WINDOW("MaxPool"), SIGNATURES(bytes)},
    AVERAGE(WINDOW, "AveragePool"),
    AVERAGE(GLOBAL, "GlobalAveragePool"),
    AVERAGE(GLOBAL, "ReduceMean"),
};

DEFINE_TABLE(int8_pool, kernels);

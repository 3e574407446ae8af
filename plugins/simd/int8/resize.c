/* Resize, channels-last: the nearest pixel of bytes, or any filter of a quantised
 * tensor. */
#include "plugins/simd/pool/resize.h"

#include "plugins/simd/int8/epilogue.h"

static bool copies(const opd_call *call)
{
    return call->kernel->claim == NULL;
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const struct int8_level *level = int8_level(call->host);
    struct resize_geometry resize;
    struct quantized quantized;
    double taps = 1;

    if (resampler_read(&resize, call->node, error)) {
        return OPD_UNSUPPORTED;
    }
    int64_t channels = resize.axes[1].input;
    double pixels = (double)value_count(call->node->outputs[0]) / (double)channels;

    if (copies(call)) {
        return resize.mode == RESIZE_NEAREST
                   ? int8_memory_bound_estimate(call, 3 * pixels, estimate)
                   : OPD_FAIL(error, OPD_UNSUPPORTED, "it takes only the nearest pixel");
    }
    for (int axis = 2; axis < resize.rank; axis++) {
        taps *= (double)resize_taps(&resize, axis);
    }
    (void)quantized_read(&quantized, call->region, NULL);
    return int8_memory_bound_estimate(call,
                                      pixels * (5 + (double)round_up(channels, level->lanes) *
                                                        (int8_vector_cost(level, taps, 12) +
                                                         int8_epilogue_cost(level, &quantized))),
                                      estimate);
}

/* One line of the output. */
struct line {
    const struct resampler *resampler;
    const struct resampler_taps *z;
    const struct resampler_taps *y;
    const uint8_t *input;
};

static struct line find_line(const opd_call *call, int64_t index)
{
    const struct resampler *resampler = call->binding;
    const int64_t *input = resampler->input;
    const int64_t *output = resampler->output;
    int64_t plane = index / output[HEIGHT];
    const struct resampler_taps *z = &resampler->taps[DEPTH][plane % output[DEPTH]];
    const struct resampler_taps *y = &resampler->taps[HEIGHT][index % output[HEIGHT]];
    int64_t row = (plane / output[DEPTH] * input[DEPTH] + z->first) * input[HEIGHT] + y->first;

    return (struct line){resampler, z, y,
                         (const uint8_t *)call->inputs[0]->data +
                             row * input[WIDTH] * resampler->input_pitch};
}

static void copy_lines(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct resampler *resampler = call->binding;
    int64_t width = resampler->output[WIDTH];
    uint8_t *to = (uint8_t *)call->outputs[0]->data + first * width * resampler->output_pitch;

    (void)thread;
    for (int64_t index = first; index < end; index++) {
        const uint8_t *from = find_line(call, index).input;

        for (int64_t x = 0; x < width; x++, to += resampler->output_pitch) {
            memcpy(to, from + resampler->taps[WIDTH][x].first * resampler->input_pitch,
                   (size_t)resampler->channels);
        }
    }
}

static void blend_pixel(const void *context, const struct int8_target *target, float *to,
                        int64_t pixel, int64_t channel, int64_t channels)
{
    const struct line *line = context;
    const int64_t *input = line->resampler->input;
    const struct resampler_taps *x = &line->resampler->taps[WIDTH][pixel];
    int64_t pitch = line->resampler->input_pitch;
    struct int8_box box = {{line->z->count, line->y->count, x->count},
                           {input[HEIGHT] * input[WIDTH] * pitch, input[WIDTH] * pitch, pitch}};

    target->level->rows->blend(to, line->input + x->first * pitch + channel, &box, channels,
                               (const float *[]){line->z->weights, line->y->weights, x->weights},
                               target->quantized->input);
}

static void blend_lines(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct resampler *resampler = call->binding;
    int64_t width = resampler->output[WIDTH];
    struct int8_target whole = int8_target_new(call, resampler->extra, pixel_pitch, NULL);

    (void)thread;
    for (int64_t index = first; index < end; index++) {
        struct line line = find_line(call, index);
        struct int8_target target = int8_target_at(&whole, index * width, 1, 0);

        int8_finish_pixels(&target, width, resampler->channels, blend_pixel, &line);
    }
}

static opd_status bind(opd_call *call, opd_error *error)
{
    if (copies(call)) {
        return resampler_bind(call, copy_lines, 0, error);
    }
    opd_status status = resampler_bind(call, blend_lines, sizeof(struct quantized), error);

    return status ? status
                  : quantized_read(((struct resampler *)call->binding)->extra, call->region, error);
}

static const opd_signature bytes[] = {
    {INPUTS({QUANTIZED_ELEMENTS, AS_PIXELS}, ANY_VIEW), OUTPUTS({QUANTIZED_ELEMENTS, AS_PIXELS})}};

static const opd_signature filtered[] = {
    {INPUTS({QUANTIZED_ELEMENTS, AS_PIXELS}), OUTPUTS({QUANTIZED_OR_FLOAT, AS_PIXELS})},
};

#define RESIZE(name, op, ...)                                                                      \
    {                                                                                              \
        PARALLEL_KERNEL(name, op), .supports = supports, .bind = bind, .run = parallel_for_run,    \
                                   __VA_ARGS__                                                     \
    }

static const opd_kernel kernels[] = {
    RESIZE("nearest_int8", "Resize", SIGNATURES(bytes)),
    RESIZE("resize_int8", "Resize", SIGNATURES(filtered), .claim = int8_claim_unary,
           .fuses = "Resize" INT8_STAGES_FUSES),
};

DEFINE_TABLE(int8_resize, kernels);

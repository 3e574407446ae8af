/* Depthwise convolution in int8. A packing holds the late bias, the channels' parameters and the
 * weights, from which their zero points have been taken. */
#include "plugins/simd/conv/conv.h"
#include "plugins/simd/core/parallel_for.h"
#include "plugins/simd/core/partition.h"
#include "plugins/simd/int8/boxes.h"
#include "plugins/simd/int8/gemm.h"
#include "plugins/simd/int8/layer.h"

#define CHANNELS 64     /* of a block of the output */
#define BOX_PIXELS 2048 /* at most */
#define ITEMS_PER_THREAD 2

struct depthwise {
    struct quantized quantized;
    struct int8_boxes boxes;
    int64_t channels;
    int64_t taps;
    int width; /* these three as in int8_depthwise_args */
    int stride;
    int64_t groups;
    int64_t parameters_offset; /* in the packing */
    int64_t weights_offset;
    int64_t channel_bytes; /* of weights */
    int64_t threads;
    int64_t offsets[];
};

static void claim(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    (void)kernel;
    if (node->inputs[1]->quantization && node->inputs[1]->shape[1] == 1) {
        quantized_offer(offer, node, 1, QUANTIZED_ALL);
    }
}

static opd_status read_depthwise(struct depthwise *depthwise, const opd_call *call,
                                 opd_error *error)
{
    const struct int8_level *level = int8_level(call->host);
    struct conv conv;
    const struct window *window = &conv.window;
    opd_status status = conv_read_node(&conv, call->node, error);

    if (status || (status = quantized_read(&depthwise->quantized, call->region, error))) {
        return status;
    }
    if (conv.group_inputs != 1 || conv.group_outputs != 1 || conv.taps > INT8_MOST_DEPTH) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "a group has more than one channel, or over %d taps", INT8_MOST_DEPTH);
    }
    int64_t width = window->kernel[WIDTH];
    bool shares = (width == 3 || width == 5 || width == 7) && window->stride[WIDTH] <= 2 &&
                  window->dilation[WIDTH] == 1;

    /* A weight less its zero point needs nine bits. */
    level = depthwise->quantized.symmetric ? level : level->widening;
    depthwise->boxes = (struct int8_boxes){level, *window, conv.samples, .staged = true};
    depthwise->channels = window->groups;
    depthwise->taps = conv.taps;
    depthwise->width = shares ? (int)width : 1;
    depthwise->stride = shares ? (int)window->stride[WIDTH] : 1;
    depthwise->groups = divide_up(conv.taps / depthwise->width, level->factors);
    depthwise->parameters_offset =
        int8_late_bias_size(&depthwise->quantized, window->groups) * (int64_t)sizeof(float);
    depthwise->weights_offset =
        depthwise->parameters_offset + int8_channels_bytes(round_up(window->groups, CHANNELS));
    depthwise->channel_bytes = depthwise->groups * depthwise->width * (int64_t)sizeof(int32_t);
    return OPD_OK;
}

static double cost_of(const struct depthwise *depthwise, const opd_region *region)
{
    const struct int8_level *level = depthwise->boxes.level;
    const struct window *window = &depthwise->boxes.window;
    double outputs =
        (double)(depthwise->boxes.samples * window->output[DEPTH] * window->output[HEIGHT]) *
        (double)round_up(window->output[WIDTH], INT8_STRIP_PIXELS) *
        (double)round_up(depthwise->channels, (int64_t)level->lanes * level->factors);
    double zips = (depthwise->stride + (depthwise->width - 1) / 4.0) * level->factors / 2;
    double instructions =
        (double)depthwise->groups * (zips + depthwise->width * (level->factors == 4 ? 1.5 : 2));
    double input = value_bytes(region->inputs[FUSED_INPUT_X]);

    return overlapped(int8_vector_cost(level, outputs, 2 + instructions) +
                          int8_vector_cost(level, input, 1) +
                          outputs * int8_epilogue_cost(level, &depthwise->quantized),
                      (input + value_bytes(region_output(region))) / 2 / sizeof(float));
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct depthwise depthwise;
    opd_status status = read_depthwise(&depthwise, call, error);

    if (!status) {
        estimate->cost = cost_of(&depthwise, call->region);
        estimate->flops =
            2.0 * (double)value_count(call->node->outputs[0]) * (double)depthwise.taps;
    }
    return status;
}

static opd_status prepare(opd_call *call, opd_error *error)
{
    struct depthwise depthwise;
    struct int8_scales scales;
    opd_status status = read_depthwise(&depthwise, call, error);

    if (status || (status = int8_packing_new(call, &depthwise.quantized, depthwise.channels,
                                             depthwise.weights_offset +
                                                 round_up(depthwise.channels, CHANNELS) *
                                                     depthwise.channel_bytes,
                                             &scales, error))) {
        return status;
    }
    const int8_t *from = call->inputs[FUSED_INPUT_WEIGHTS]->data;
    char *packing = call->packing;
    int64_t factors = depthwise.boxes.level->factors;
    int64_t block = factors * depthwise.boxes.level->lanes;

    for (int64_t channel = 0; channel < depthwise.channels; channel++) {
        int64_t first = channel / block * block;
        int64_t place = int8_block_place(block / factors, factors, channel - first);
        char *to = packing + depthwise.weights_offset + first * depthwise.channel_bytes;
        int64_t total = 0;

        for (int64_t tap = 0; tap < depthwise.taps; tap++) {
            int64_t line = tap / depthwise.width;
            int64_t lane =
                (line / factors * depthwise.width + tap % depthwise.width) * block + place;
            int32_t weight = *from++ - scales.zero_points[channel];

            if (factors == 4) {
                ((int8_t *)to)[lane * factors + line % factors] = (int8_t)weight;
            } else {
                ((int16_t *)to)[lane * factors + line % factors] = (int16_t)weight;
            }
            total += weight;
        }
        int8_channel_set((struct int8_channels *)(packing + depthwise.parameters_offset),
                         first + place, &scales, channel, total);
    }
    call->host->free(call->host, scales.multipliers);
    return OPD_OK;
}

static opd_status bind(opd_call *call, opd_error *error)
{
    struct depthwise plan;
    opd_status status = read_depthwise(&plan, call, error);

    if (status) {
        return status;
    }
    double cost = cost_of(&plan, call->region);
    int64_t count = plan.groups * plan.boxes.level->factors;

    plan.threads = partition_threads(call->host, cost);
    struct int8_boxes_request request = {
        .most_pixels = BOX_PIXELS,
        .least_count = most(plan.threads > 1 ? plan.threads * ITEMS_PER_THREAD : 1,
                            partition_least_items(cost)),
        .threads = plan.threads,
        .stages = true,
        .whole_rows = plan.width > 1,
    };

    int8_boxes_plan(&plan.boxes, call->host, &(struct int8_source){0}, &request);
    call->workspace_bytes = plan.threads * plan.boxes.thread_bytes;
    if ((status = parallel_for_bind(call, &plan, sizeof plan, count * sizeof(int64_t), error))) {
        return status;
    }
    struct depthwise *depthwise = call->binding;

    /* The last group is filled up with the last tap, whose weights are zero there. */
    for (int64_t i = 0; i < count; i++) {
        depthwise->offsets[i] =
            int8_boxes_tap_offset(&plan.boxes, least(i * plan.width, plan.taps - plan.width));
    }
    return OPD_OK;
}

struct job {
    const opd_call *call;
    struct int8_source source;
    struct quantization input;
    struct int8_target target;
};

/* All channels of the pixels that `args` has, of which the first is the output's `pixel`. */
static void run_pixels(const struct job *job, struct int8_depthwise_args *args, const char *input,
                       int64_t pixel)
{
    const struct depthwise *depthwise = job->call->binding;
    const struct int8_level *level = depthwise->boxes.level;
    const char *packing = job->call->packing;
    struct int8_block block;

    block.rows = args->lines * args->pixels;
    for (int64_t channel = 0; channel < depthwise->channels; channel += block.columns) {
        struct int8_target target = int8_target_at(&job->target, pixel, 1, channel);

        block.columns =
            least(INT8_BLOCK / CHANNELS / block.rows * CHANNELS, depthwise->channels - channel);
        block.pitch = round_up(block.columns, (int64_t)level->lanes * level->factors);
        args->channels = block.columns;
        args->input = input + channel * int8_factor_size(level);
        args->weights = packing + depthwise->weights_offset + channel * depthwise->channel_bytes;
        args->parameters =
            (const void *)(packing + depthwise->parameters_offset + int8_channels_bytes(channel));
        args->sink = int8_sink_for(&target, &block, job->input, true, block.pitch == block.columns);
        level->depthwise(args);
        int8_finish_sink(&target, &block, &args->sink);
    }
}

static void run_partition(const void *context, struct partition *partition)
{
    const struct job *job = context;
    const struct depthwise *depthwise = job->call->binding;
    const struct int8_boxes *boxes = &depthwise->boxes;
    const int64_t *output = boxes->window.output;
    char *workspace = (char *)job->call->workspace + partition->thread * boxes->thread_bytes;
    struct int8_depthwise_args args = {
        .line_step = boxes->output_steps[HEIGHT],
        .pixel_step =
            depthwise->width > 1 ? boxes->staged_steps[WIDTH] : boxes->output_steps[WIDTH],
        .width = depthwise->width,
        .stride = depthwise->stride,
        .groups = depthwise->groups,
        .offsets = depthwise->offsets,
    };

    for (int64_t item; partition_take(partition, &item);) {
        struct int8_box_place place;
        const char *input = int8_boxes_stage(boxes, &job->source, item, workspace, &place);
        int64_t width = place.sizes[WIDTH];
        int64_t lines = width == output[WIDTH] ? most(1, INT8_BLOCK / CHANNELS / width) : 1;
        int64_t line = (place.sample * output[DEPTH] + place.first[DEPTH]) * output[HEIGHT] +
                       place.first[HEIGHT];

        for (int64_t y = 0; y < place.sizes[HEIGHT]; y += lines) {
            for (int64_t x = 0; x < width; x += args.pixels) {
                args.lines = least(lines, place.sizes[HEIGHT] - y);
                args.pixels = least(INT8_BLOCK / CHANNELS, width - x);
                run_pixels(job, &args, input + y * args.line_step + x * boxes->output_steps[WIDTH],
                           (line + y) * output[WIDTH] + place.first[WIDTH] + x);
            }
        }
    }
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct depthwise *depthwise = call->binding;
    const opd_tensor *x = call->inputs[FUSED_INPUT_X];
    struct quantization input = quantized_input(&depthwise->quantized, call);
    struct job job = {
        .call = call,
        .source = {int8_rows_of(x, pixel_pitch(x), input), .padding = (uint8_t)input.zero_point},
        .input = input,
        .target = int8_target_new(call, &depthwise->quantized, pixel_pitch, call->packing),
    };

    (void)error;
    partition_run(call->host, depthwise->threads, int8_boxes_count(&depthwise->boxes),
                  run_partition, &job);
    return OPD_OK;
}

static const opd_signature signatures[] = {
    INT8_LAYER_SIGNATURE(PIXELS, QUANTIZED_ELEMENTS, AS_PIXELS),
};

static const opd_kernel kernels[] = {
    {
        PACKING_KERNEL,
        .name = "depthwise_int8",
        .op = "Conv",
        .fuses = "Conv" INT8_FUSES,
        .flags = OPD_KERNEL_THREADED,
        SIGNATURES(signatures),
        .claim = claim,
        .supports = supports,
        .prepare = prepare,
        .bind = bind,
        .run = run,
    },
};

DEFINE_TABLE(int8_depthwise, kernels);

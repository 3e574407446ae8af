/* Winograd's F(2x2, 3x3) in integers, which gives the same sums as the direct kernel from 4
 * products for each 9. Its factors need 16 bits, so it is for the levels that widen theirs anyway.
 * An item is a box of tiles by a block of columns.
 *
 * A packing holds the late bias, the channels' parameters and the transformed weights. */
#include "plugins/simd/core/partition.h"
#include "plugins/simd/int8/boxes.h"
#include "plugins/simd/int8/conv.h"
#include "plugins/simd/int8/epilogue.h"

#define PLACES INT8_WINOGRAD_PLACES
#define LEAST_TILES 18 /* of a box, which streams all the weights */
#define MOST_TILES 60
#define ITEMS_PER_THREAD 8

struct winograd {
    struct quantized quantized;
    struct conv conv;
    struct int8_boxes boxes; /* of tiles */
    int64_t steps;           /* pairs of input channels */
    int64_t panel;           /* columns, of which two panels make a strip */
    int64_t channels_offset; /* in the packing */
    int64_t weights_offset;
    int64_t bytes;

    int64_t threads;
    int64_t column_step;
    int64_t column_blocks;
    struct int8_winograd_args args;
    int64_t sums_offset; /* in a thread's workspace, after the box and the inputs */
    int64_t thread_bytes;
};

static void claim(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    const opd_value *weights = node->inputs[1];

    if (weights->rank == 4 && weights->shape[2] == 3 && weights->shape[3] == 3 &&
        node_int(node, "group", 1) == 1) {
        int8_conv_claim(kernel, node, offer);
    }
}

/* Elements of the weights of `columns` columns. */
static int64_t weights_size(const struct winograd *winograd, int64_t columns)
{
    return PLACES * 2 * winograd->steps * round_up(columns, winograd->panel);
}

static opd_status read_winograd(struct winograd *winograd, const opd_call *call, opd_error *error)
{
    const struct int8_level *level = int8_level(call->host)->widening;
    const struct conv *conv = &winograd->conv;
    opd_status status = conv_read_node(&winograd->conv, call->node, error);

    if (status || (status = quantized_read(&winograd->quantized, call->region, error))) {
        return status;
    }
    struct window tiles = conv->window;
    int64_t weight = winograd->quantized.symmetric ? -INT8_MIN : UINT8_MAX;

    for (int axis = HEIGHT; axis <= WIDTH; axis++) {
        if (tiles.stride[axis] != 1 || tiles.dilation[axis] != 1) {
            return OPD_FAIL(error, OPD_UNSUPPORTED, "it has a stride or a dilation");
        }
        tiles.kernel[axis] = 4;
        tiles.stride[axis] = 2;
        tiles.output[axis] = divide_up(tiles.output[axis], 2);
    }
    if (conv->group_inputs > INT32_MAX / (weight * UINT8_MAX * conv->taps * 4)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "four times a sum could overflow");
    }
    winograd->boxes = (struct int8_boxes){level, tiles, conv->samples, .staged = true};
    winograd->steps = divide_up(conv->group_inputs, 2);
    winograd->panel = 2L * level->lanes;
    winograd->channels_offset =
        int8_late_bias_size(&winograd->quantized, conv->group_outputs) * (int64_t)sizeof(float);
    winograd->weights_offset =
        winograd->channels_offset +
        int8_channels_bytes(round_up(conv->group_outputs, 2 * winograd->panel));
    winograd->bytes = winograd->weights_offset +
                      weights_size(winograd, conv->group_outputs) * (int64_t)sizeof(int16_t);
    return OPD_OK;
}

static double cost_of(const struct winograd *winograd)
{
    const struct int8_level *level = winograd->boxes.level;
    const struct conv *conv = &winograd->conv;
    int64_t each = opd_shape_count(AXES, winograd->boxes.window.output);
    double tiles = (double)(conv->samples * most(4, each));
    double inputs = tiles * (double)round_up(conv->group_inputs, winograd->panel);
    double outputs = tiles * (double)round_up(conv->group_outputs, 2 * winograd->panel);

    return tiles * (double)weights_size(winograd, conv->group_outputs) / (0.9 * level->products) +
           int8_vector_cost(level, inputs, 60) + int8_vector_cost(level, outputs, 140) +
           4 * outputs * int8_epilogue_cost(level, &winograd->quantized);
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct winograd winograd;
    opd_status status = read_winograd(&winograd, call, error);

    if (!status) {
        int8_conv_estimate(call, cost_of(&winograd), winograd.bytes, estimate);
    }
    return status;
}

/* ---- Packing ---- */

struct packing_job {
    const struct winograd *winograd;
    const struct int8_scales *scales;
    const int8_t *weights;
    char *packing;
};

/* Three weights, `step` apart, become four. */
static void transform_line(int32_t *line, int64_t step)
{
    int32_t ends = line[0] + line[2 * step];

    line[3 * step] = 2 * line[2 * step];
    line[2 * step] = ends - line[step];
    line[step] += ends;
    line[0] *= 2;
}

static void pack_panel(void *context, size_t index)
{
    const struct packing_job *job = context;
    const struct winograd *winograd = job->winograd;
    int64_t inputs = winograd->conv.group_inputs;
    int64_t first = (int64_t)index * winograd->panel;
    int16_t *panel =
        (int16_t *)(job->packing + winograd->weights_offset) + weights_size(winograd, first);

    for (int64_t column = first;
         column < least(first + winograd->panel, winograd->conv.group_outputs); column++) {
        const int8_t *from = job->weights + column * inputs * winograd->conv.taps;
        int64_t total = 0;

        for (int64_t k = 0; k < inputs; k++) {
            int32_t tile[PLACES];

            for (int64_t y = 0; y < 3; y++) {
                for (int64_t x = 0; x < 3; x++) {
                    tile[4 * y + x] = *from++ - job->scales->zero_points[column];
                    total += tile[4 * y + x];
                }
                transform_line(tile + 4 * y, 1);
            }
            for (int64_t x = 0; x < 4; x++) {
                transform_line(tile + x, 4);
            }
            for (int64_t place = 0; place < PLACES; place++) {
                panel[((place * winograd->steps + k / 2) * winograd->panel + column - first) * 2 +
                      k % 2] = (int16_t)tile[place];
            }
        }
        int8_channel_set((struct int8_channels *)(job->packing + winograd->channels_offset), column,
                         job->scales, column, total);
    }
}

static opd_status prepare(opd_call *call, opd_error *error)
{
    struct winograd winograd;
    struct int8_scales scales;
    opd_status status = read_winograd(&winograd, call, error);

    if (status || (status = int8_packing_new(call, &winograd.quantized, winograd.conv.group_outputs,
                                             winograd.bytes, &scales, error))) {
        return status;
    }
    call->host->parallel(
        call->host, divide_up(winograd.conv.group_outputs, winograd.panel), pack_panel,
        &(struct packing_job){&winograd, &scales, call->inputs[FUSED_INPUT_WEIGHTS]->data,
                              call->packing});
    call->host->free(call->host, scales.multipliers);
    return OPD_OK;
}

/* ---- Running ---- */

static opd_status bind(opd_call *call, opd_error *error)
{
    struct winograd winograd;
    struct int8_winograd_args *args = &winograd.args;
    opd_status status = read_winograd(&winograd, call, error);

    if (status) {
        return status;
    }
    double cost = cost_of(&winograd);
    int64_t strip = 2 * winograd.panel;
    int64_t strips = divide_up(winograd.conv.group_outputs, strip);

    winograd.threads = partition_threads(call->host, cost);
    args->depth = round_up(winograd.conv.group_inputs, winograd.panel);

    int64_t fitting =
        (int64_t)(call->host->cache_bytes[1] / 2 / sizeof(int16_t[PLACES])) / args->depth;
    struct int8_boxes_request request = {
        .most_pixels = within(fitting, LEAST_TILES, MOST_TILES),
        .threads = strips >= 2 * winograd.threads ? 1 : winograd.threads,
        .whole_rows = true,
    };

    int8_boxes_plan(&winograd.boxes, call->host, &(struct int8_source){0}, &request);

    int64_t tiles = opd_shape_count(AXES, winograd.boxes.sizes) + INT8_WINOGRAD_ROWS;
    int64_t wanted = most(winograd.threads * ITEMS_PER_THREAD, partition_least_items(cost));

    winograd.column_step =
        most(1, strips / divide_up(wanted, int8_boxes_count(&winograd.boxes))) * strip;
    winograd.column_blocks = divide_up(winograd.conv.group_outputs, winograd.column_step);

    /* An odd number of cache lines, so that the places do not meet in one set. */
    args->inputs_step = (aligned_bytes(tiles * args->depth, sizeof(int16_t)) | OPD_ALIGNMENT) /
                        (int64_t)sizeof(int16_t);
    args->sums_step =
        (aligned_bytes(tiles * strip, sizeof(int32_t)) | OPD_ALIGNMENT) / (int64_t)sizeof(int32_t);
    winograd.sums_offset =
        winograd.boxes.thread_bytes + args->inputs_step * (int64_t)sizeof(int16_t[PLACES]);
    winograd.thread_bytes =
        winograd.sums_offset + args->sums_step * (int64_t)sizeof(int32_t[PLACES]);
    call->workspace_bytes = winograd.threads * winograd.thread_bytes;
    return binding_new(call, &winograd, sizeof winograd, error);
}

/* What one thread works with. */
struct thread_state {
    const struct winograd *winograd;
    const char *packing;
    struct quantization input;
    struct int8_target target;
    struct int8_winograd_args args;
    struct int8_box_place place;
};

static void run_strip(const struct thread_state *state, int64_t column)
{
    const struct winograd *winograd = state->winograd;
    const struct int8_winograd_ukernels *ukernels = winograd->boxes.level->winograd;
    const struct int8_box_place *place = &state->place;
    const int64_t *output = winograd->conv.window.output;
    const int16_t *weights = (const int16_t *)(state->packing + winograd->weights_offset);
    int64_t top = 2 * place->first[HEIGHT];
    int64_t left = 2 * place->first[WIDTH];
    struct int8_block block;

    block.rows = least(2 * place->sizes[WIDTH], output[WIDTH] - left);
    block.columns = block.pitch = least(2 * winograd->panel, winograd->conv.group_outputs - column);
    for (int64_t done = 0; done < block.columns; done += winograd->panel) {
        ukernels->multiply(&state->args, opd_shape_count(AXES, place->sizes), done,
                           weights + weights_size(winograd, column + done), winograd->steps);
    }
    for (int64_t y = 0; y < least(2 * place->sizes[HEIGHT], output[HEIGHT] - top); y++) {
        int64_t line = place->sample * output[HEIGHT] + top + y;
        struct int8_target target =
            int8_target_at(&state->target, line * output[WIDTH] + left, 1, column);
        struct int8_sink sink = int8_sink_for(&target, &block, state->input, true);

        ukernels->restore(&state->args, y / 2 * place->sizes[WIDTH], y % 2, block.rows,
                          block.columns,
                          (const void *)(state->packing + winograd->channels_offset +
                                         int8_channels_bytes(column)),
                          &sink);
        int8_finish_sink(&target, &block, &sink);
    }
}

static void run_partition(const void *context, struct partition *partition)
{
    const opd_call *call = context;
    const struct winograd *winograd = call->binding;
    const struct int8_boxes *boxes = &winograd->boxes;
    const opd_tensor *x = call->inputs[FUSED_INPUT_X];
    char *workspace = (char *)call->workspace + partition->thread * winograd->thread_bytes;
    struct thread_state state = {
        .winograd = winograd,
        .packing = call->packing,
        .input = quantized_input(&winograd->quantized, call),
        .target = int8_target_new(call, &winograd->quantized, pixel_pitch, call->packing),
        .args = winograd->args,
    };
    struct int8_source source = {int8_rows_of(x, pixel_pitch(x), state.input),
                                 .padding = (uint8_t)state.input.zero_point};
    const int64_t *sizes = state.place.sizes;
    int64_t box = -1;

    state.args.inputs = (int16_t *)(workspace + boxes->thread_bytes);
    state.args.sums = (int32_t *)(workspace + winograd->sums_offset);
    for (int64_t item; partition_take(partition, &item);) {
        int64_t first = item % winograd->column_blocks * winograd->column_step;
        int64_t end = least(first + winograd->column_step, winograd->conv.group_outputs);

        if (item / winograd->column_blocks != box) {
            box = item / winograd->column_blocks;
            int8_boxes_stage(boxes, &source, box, workspace, &state.place);
            for (int64_t y = 0; y < sizes[HEIGHT]; y++) {
                boxes->level->winograd->transform(&state.args, y * sizes[WIDTH], sizes[WIDTH],
                                                  workspace + y * boxes->output_steps[HEIGHT],
                                                  boxes->tap_steps[HEIGHT],
                                                  winograd->conv.group_inputs);
            }
        }
        for (int64_t column = first; column < end; column += 2 * winograd->panel) {
            run_strip(&state, column);
        }
    }
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct winograd *winograd = call->binding;

    (void)error;
    partition_run(call->host, winograd->threads,
                  int8_boxes_count(&winograd->boxes) * winograd->column_blocks, run_partition,
                  call);
    return OPD_OK;
}

static const opd_signature signatures[] = {
    INT8_LAYER_SIGNATURE(PIXELS, QUANTIZED_ELEMENTS, AS_PIXELS),
};

static const opd_kernel kernels[] = {
    {
        PACKING_KERNEL,
        .name = "winograd_int8",
        .op = "Conv",
        .fuses = "Conv" INT8_FUSES,
        .flags = OPD_KERNEL_THREADED | OPD_KERNEL_WINOGRAD,
        SIGNATURES(signatures),
        .claim = claim,
        .supports = supports,
        .prepare = prepare,
        .bind = bind,
        .run = run,
    },
};

DEFINE_TABLE(int8_winograd, kernels);

/* The blocks of mobile networks: a pointwise expansion, a depthwise convolution and a pointwise
 * projection, of which either end may be missing. The wide tensors between them never exist whole:
 * each thread walks down the image with a ring of expanded rows, which stays in L2.
 *
 * A packing holds those of the stages, one after another. */
#include "plugins/simd/depthwise.h"
#include "plugins/simd/layer.h"
#include "plugins/simd/shares.h"

#define MOST_NODES (STAGES * (2 + ACTIVATION_MAX_NODES))
#define CHUNK_PIXELS 192                  /* at most, unless one row is longer */
#define GRANULE (PANEL > 16 ? PANEL : 16) /* channels */
#define SLICED_HEIGHT 32 /* below this, threads divide the channels if nothing mixes them again */

enum {
    EXPAND,
    FILTER,
    PROJECT,
    STAGES
};

/* After X come the weights and the bias of each stage, and then the residual. */
#define INPUT_WEIGHTS(stage) (1 + 2 * (stage))
#define INPUT_BIAS(stage) (2 + 2 * (stage))
#define INPUT_RESIDUAL INPUT_WEIGHTS(STAGES)

struct block {
    bool has[STAGES];
    struct conv stages[STAGES];
    int64_t offsets[STAGES + 1]; /* in the packing */

    int64_t threads;
    int64_t chunks;   /* of rows, in each sample */
    int64_t slices;   /* of channels */
    int64_t granules; /* of channels, at which slices start */
    int64_t pitch;    /* of the ring and of the filtered rows */
    int64_t ring_rows;
    int64_t ring_size; /* these two in elements */
    int64_t thread_size;
};

/* ---- Matching ---- */

/* Receives the tails of one stage. Its region holds the stages before. */
struct chain {
    opd_offer base;
    opd_offer *host;
    int stage;
    size_t node_count;
    const opd_node *nodes[MOST_NODES];
    const opd_value *inputs[INPUT_RESIDUAL + 1];
};

static bool fits_stage(const opd_node *node, int stage)
{
    if (!node_is(node, "Conv") || node->inputs[0]->rank != 4) {
        return false;
    }
    const int64_t *weights = node->inputs[1]->shape;
    int64_t groups = node_int(node, "group", 1);

    return stage == FILTER ? groups > 1 && weights[0] == groups && weights[1] == 1
                           : groups == 1 && weights[2] == 1 && weights[3] == 1;
}

static void follow(struct chain *chain, const opd_node *node, int stage)
{
    chain->stage = stage;
    chain->inputs[INPUT_WEIGHTS(stage)] = node->inputs[1];
    chain->inputs[INPUT_BIAS(stage)] = node_input(node, 2);
    tail_offer(&chain->base, node, 1, ACTIVATION_ALL | (stage == PROJECT ? TAIL_RESIDUAL : 0));
}

static void take_tail(opd_offer *offer, const opd_region *tail)
{
    struct chain chain = *(struct chain *)offer;
    const opd_value *result = tail->nodes[tail->node_count - 1]->outputs[0];
    const opd_node *next = value_sole_consumer(result);
    opd_region region = {.size = sizeof region, .nodes = chain.nodes, .inputs = chain.inputs};

    memcpy(chain.nodes + chain.node_count, tail->nodes, tail->node_count * sizeof chain.nodes[0]);
    chain.node_count += tail->node_count;
    if (tail->input_count > TAIL_INPUT_RESIDUAL) {
        chain.inputs[INPUT_RESIDUAL] = tail->inputs[TAIL_INPUT_RESIDUAL];
    }
    if (chain.node_count > tail->node_count) {
        region.node_count = chain.node_count;
        region.input_count = COUNT_OF(chain.inputs);
        while (!chain.inputs[region.input_count - 1]) {
            region.input_count--;
        }
        chain.host->take(chain.host, &region);
    }
    if (chain.stage < PROJECT && fits_stage(next, chain.stage + 1) && next->inputs[0] == result) {
        follow(&chain, next, chain.stage + 1);
    }
}

static void claim(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    struct chain chain = {.base = {take_tail}, .host = offer, .inputs = {node->inputs[0]}};

    (void)kernel;
    if (fits_stage(node, EXPAND)) {
        follow(&chain, node, EXPAND);
    } else if (fits_stage(node, FILTER)) {
        follow(&chain, node, FILTER);
    }
}

/* Reads the activation among the nodes from `first` to the next Conv, and returns where that is. */
static size_t read_activation(struct activation *activation, const opd_region *region, size_t first)
{
    const opd_node *matched[ACTIVATION_MAX_NODES];
    size_t end = first;

    while (end < region->node_count && !node_is(region->nodes[end], "Conv")) {
        end++;
    }
    if (end == first + 1) {
        activation_read(activation, region->nodes[first]);
    } else if (end > first) {
        activation_match(activation, region->nodes[first - 1]->outputs[0], matched);
    }
    return end;
}

static opd_status read_block(struct block *block, const opd_region *region, opd_error *error)
{
    size_t at = 0;

    *block = (struct block){0};
    for (int stage = 0; stage < STAGES; stage++) {
        struct conv *conv = &block->stages[stage];

        block->offsets[stage + 1] = block->offsets[stage];
        block->has[stage] = at < region->node_count && fits_stage(region->nodes[at], stage);
        if (!block->has[stage] && stage == FILTER) {
            return OPD_FAIL(error, OPD_UNSUPPORTED, "the block has no depthwise convolution");
        }
        if (!block->has[stage]) {
            continue;
        }
        opd_status status = conv_read_node(conv, region->nodes[at++], error);

        if (status || (stage == FILTER && (status = depthwise_check(conv, error)))) {
            return status;
        }
        if (stage != FILTER && !conv_is_pointwise(conv)) {
            return OPD_FAIL(error, OPD_UNSUPPORTED, "a 1x1 convolution has strides or pads");
        }
        conv->epilogue.has_residual = stage == PROJECT && region->input_count > INPUT_RESIDUAL;
        at = read_activation(&conv->epilogue.activation, region, at + conv->epilogue.has_residual);
        block->offsets[stage + 1] += round_up(
            stage == FILTER ? depthwise_size(conv, conv->window.groups) : layer_group_size(conv),
            16);
    }
    return OPD_OK;
}

/* ---- Planning ---- */

/* Rows of the input under `rows` rows of the output. */
static int64_t reach(const struct window *window, int64_t rows)
{
    return least(window->input[HEIGHT],
                 (rows - 1) * window->stride[HEIGHT] +
                     (window->kernel[HEIGHT] - 1) * window->dilation[HEIGHT] + 1);
}

static bool is_sliced(const struct block *block)
{
    return !block->has[PROJECT] && block->stages[FILTER].window.input[HEIGHT] < SLICED_HEIGHT;
}

static void estimate_for(const struct block *block, opd_estimate *estimate)
{
    const struct conv *filter = &block->stages[FILTER];
    const struct conv *first = block->has[EXPAND] ? &block->stages[EXPAND] : filter;
    const struct conv *last = block->has[PROJECT] ? &block->stages[PROJECT] : filter;
    const struct window *window = &filter->window;
    double arithmetic = 0;

    /* Where threads divide an image, both expand the rows at the seam and read all the weights. */
    double seams = is_sliced(block) ? 0 : 1 / (double)filter->samples;
    double shared_rows = (double)most(0, reach(window, 1) - window->stride[HEIGHT]);

    estimate->flops = 0;
    for (int stage = 0; stage < STAGES; stage++) {
        const struct conv *conv = &block->stages[stage];
        int64_t pixels = conv->samples * conv->output_pixels;
        double outputs = (double)(pixels * conv->window.output_channels);

        if (block->has[stage]) {
            double cost = outputs * epilogue_cost(&conv->epilogue) +
                          (stage == FILTER
                               ? depthwise_cost(conv)
                               : product_cost(pixels, 1, conv->group_inputs, conv->group_outputs));

            arithmetic +=
                cost *
                (stage == EXPAND ? 1 + seams * shared_rows / (double)window->input[HEIGHT] : 1);
            estimate->flops += 2 * outputs * (double)(conv->taps * conv->group_inputs);
        }
    }
    double ends = (double)(first->input_pixels * first->window.input_channels +
                           last->output_pixels * last->window.output_channels);
    double passes = (double)filter->samples * (1 + seams);

    estimate->cost = overlapped(arithmetic, (double)block->offsets[STAGES] * passes +
                                                (double)filter->samples * ends / 2 / FACTORS);
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct block block;
    opd_status status = read_block(&block, call->region, error);

    if (!status) {
        estimate_for(&block, estimate);
    }
    return status;
}

static opd_status prepare(opd_call *call, opd_error *error)
{
    struct block block;
    opd_status status = read_block(&block, call->region, error);

    if (status || (status = packing_new(call, block.offsets[STAGES], error))) {
        return status;
    }
    for (int stage = 0; stage < STAGES; stage++) {
        const opd_tensor *weights = call_input(call, INPUT_WEIGHTS(stage));
        const opd_tensor *bias = call_input(call, INPUT_BIAS(stage));
        float *to = (float *)call->packing + block.offsets[stage];

        if (weights && stage == FILTER) {
            depthwise_pack(&block.stages[stage], weights->data, bias ? bias->data : NULL, to);
        } else if (weights) {
            layer_pack(call->host, &block.stages[stage], weights->data, bias ? bias->data : NULL,
                       to);
        }
    }
    return OPD_OK;
}

/* Slices that fit in the cache, and several for each thread. */
static int64_t count_slices(const struct block *block, int64_t cache_floats)
{
    const struct conv *filter = &block->stages[FILTER];
    int64_t fitting =
        cache_floats / 4 * FACTORS / (filter->input_pixels + block->stages[EXPAND].group_inputs);
    int64_t slices = most(divide_up(block->granules, divide_up(most(1, fitting), GRANULE)),
                          divide_up(6 * block->threads, filter->samples));

    return least(round_up(slices, block->threads), block->granules);
}

static opd_status bind(opd_call *call, opd_error *error)
{
    struct block block;
    const struct conv *filter = &block.stages[FILTER];
    const struct window *window = &filter->window;
    opd_estimate estimate;
    opd_status status = read_block(&block, call->region, error);

    if (status) {
        return status;
    }
    int64_t cache_floats = (int64_t)(call->host->cache_bytes[1] / sizeof(float));
    int64_t height = window->output[HEIGHT];
    int64_t width = window->output[WIDTH];

    estimate_for(&block, &estimate);
    block.threads = shares_threads(call->host, estimate.cost);
    block.granules = divide_up(window->groups, GRANULE);
    block.slices = is_sliced(&block) ? count_slices(&block, cache_floats) : 1;
    block.pitch =
        least(divide_up(block.granules, block.slices) * GRANULE, round_up(window->groups, 16));

    /* Few rows at a time keep the ring in L2, but each time the weights are read again. */
    int64_t row_floats =
        (window->input[WIDTH] * window->stride[HEIGHT] + width) * block.pitch / FACTORS;
    int64_t rows =
        block.offsets[STAGES] > cache_floats / 4 ? height : cache_floats / 4 / row_floats;

    block.chunks =
        is_sliced(&block) ? 1 : divide_up(height, within(rows, 1, divide_up(CHUNK_PIXELS, width)));
    while (block.chunks < height &&
           !shares_are_even(filter->samples * block.slices * block.chunks, block.threads)) {
        block.chunks++;
    }
    rows = divide_up(height, block.chunks);
    block.ring_rows = reach(window, rows);
    block.ring_size = block.has[EXPAND] ? block.ring_rows * window->input[WIDTH] * block.pitch : 0;
    block.thread_size = block.ring_size + (block.has[PROJECT] ? rows * width * block.pitch : 0);
    call->workspace_bytes = block.threads * block.thread_size * sizeof(element);
    return binding_new(call, &block, sizeof block, error);
}

/* ---- Running ---- */

/* One thread's way down one slice of one sample. */
struct walk {
    const opd_call *call;
    const struct block *block;
    const element *input; /* the sample */
    int64_t input_pitch;
    int64_t channel;
    int64_t channels;
    element *ring;
    int64_t origin; /* the row at the ring's start */
    int64_t done;   /* the first row that the ring lacks */
};

/* Weights that outgrow L2 are taken a few panels at a time, while the next ones arrive. */
static void multiply(const struct walk *walk, int stage, struct product product, int64_t first)
{
    const struct block *block = walk->block;
    const struct conv *conv = &block->stages[stage];
    const float *packing = walk->call->packing;
    const float *bias = packing + block->offsets[stage];
    const float *end = packing + block->offsets[STAGES];
    struct target target = product.target;
    int64_t columns = product.columns;
    int64_t depth = panel_rows(conv->group_inputs);
    size_t cache_bytes = walk->call->host->cache_bytes[1];
    bool streams = block->offsets[STAGES] * sizeof(float) > cache_bytes / 4;
    int64_t step = streams
                       ? most(1, (int64_t)(cache_bytes / 16 / sizeof(float[PANEL])) / depth) * PANEL
                       : columns;

    product.taps = 1;
    product.depth = conv->group_inputs;
    product.epilogue = &conv->epilogue;
    product.cache_bytes = cache_bytes;
    for (int64_t column = 0; column < columns; column += step) {
        product.columns = least(step, columns - column);
        product.bias = bias + first + column;
        product.weights = bias + panels_size(1, conv->group_outputs) + (first + column) * depth;
        product.target = target_at(&target, 0, column);
        if (streams) {
            product.ahead = product.weights + panels_size(depth, product.columns);
            product.ahead_count = least(step * depth, end - product.ahead);
        }
        product_run(&product);
    }
}

static element *ring_row(const struct walk *walk, int64_t row)
{
    const struct block *block = walk->block;

    return walk->ring + (row - walk->origin) % block->ring_rows *
                            block->stages[FILTER].window.input[WIDTH] * block->pitch;
}

/* Brings the input's rows from `top` to `bottom` into the ring. */
static void expand(struct walk *walk, int64_t top, int64_t bottom)
{
    const struct block *block = walk->block;
    int64_t width = block->stages[FILTER].window.input[WIDTH];

    if (walk->done <= top) {
        walk->origin = walk->done = top;
    }
    while (walk->done < bottom) {
        int64_t rows = least(bottom - walk->done,
                             block->ring_rows - (walk->done - walk->origin) % block->ring_rows);
        struct product product = {
            .rows = rows * width,
            .columns = round_up(walk->channels, LANES),
            .input = walk->input + walk->done * width * walk->input_pitch,
            .input_pitch = walk->input_pitch,
            .target = {.output = ring_row(walk, walk->done),
                       .pitch = block->pitch,
                       .narrow = BFLOAT16},
        };

        multiply(walk, EXPAND, product, walk->channel);
        walk->done += rows;
    }
}

static void filter_row(const struct walk *walk, int64_t row, const struct target *target)
{
    const struct block *block = walk->block;
    const struct conv *filter = &block->stages[FILTER];
    const struct window *window = &filter->window;
    const float *packing = (const float *)walk->call->packing + block->offsets[FILTER];
    struct lines lines;

    lines.count = 0;
    lines.pitch = block->has[EXPAND] ? block->pitch : walk->input_pitch;
    for (int64_t tap = 0; tap < window->kernel[HEIGHT]; tap++) {
        int64_t y = tap_position(window, HEIGHT, row, tap);

        if (is_inside(y, window->input[HEIGHT])) {
            lines.of[lines.count].tap = tap * window->kernel[WIDTH];
            lines.of[lines.count++].pixels =
                block->has[EXPAND] ? ring_row(walk, y)
                                   : walk->input + y * window->input[WIDTH] * lines.pitch;
        }
    }
    depthwise_row(filter, &lines, packing + depthwise_size(filter, walk->channel),
                  block->has[PROJECT] && block->has[EXPAND] ? round_up(walk->channels, LANES)
                                                            : walk->channels,
                  target);
}

static void run_chunk(struct walk *walk, int64_t sample, int64_t chunk)
{
    const struct block *block = walk->block;
    const struct window *window = &block->stages[FILTER].window;
    const opd_tensor *residual = call_input(walk->call, INPUT_RESIDUAL);
    int64_t width = window->output[WIDTH];
    int64_t first = part_start(window->output[HEIGHT], block->chunks, chunk);
    int64_t end = part_start(window->output[HEIGHT], block->chunks, chunk + 1);
    struct target whole = pixel_target(walk->call->outputs[0], residual);
    struct target output =
        target_at(&whole, (sample * window->output[HEIGHT] + first) * width, walk->channel);
    struct target filtered = {
        .output = walk->ring + block->ring_size, .pitch = block->pitch, .narrow = BFLOAT16};

    if (block->has[EXPAND]) {
        expand(walk, most(0, tap_position(window, HEIGHT, first, 0)),
               least(window->input[HEIGHT],
                     tap_position(window, HEIGHT, end - 1, window->kernel[HEIGHT] - 1) + 1));
    }
    for (int64_t row = first; row < end; row++) {
        struct target target =
            target_at(block->has[PROJECT] ? &filtered : &output, (row - first) * width, 0);

        filter_row(walk, row, &target);
    }
    if (block->has[PROJECT]) {
        struct product product = {
            .rows = (end - first) * width,
            .columns = block->stages[PROJECT].group_outputs,
            .input = filtered.output,
            .input_pitch = filtered.pitch,
            .target = output,
        };

        multiply(walk, PROJECT, product, 0);
    }
}

static int64_t slice_start(const struct block *block, int64_t slice)
{
    return least(block->stages[FILTER].window.groups,
                 part_start(block->granules, block->slices, slice) * GRANULE);
}

static void run_share(const void *context, struct share *share)
{
    const opd_call *call = context;
    const struct block *block = call->binding;
    const struct conv *filter = &block->stages[FILTER];
    int64_t previous = -1;
    struct walk walk = {
        .call = call,
        .block = block,
        .input_pitch = pixel_pitch(call->inputs[0]),
        .ring = (element *)call->workspace + share->thread * block->thread_size,
    };

    for (int64_t item; share_take(share, &item); previous = item) {
        int64_t chunk = item % block->chunks;
        int64_t slice = item / block->chunks % block->slices;
        int64_t sample = item / block->chunks / block->slices;

        walk.input = (const element *)call->inputs[0]->data +
                     sample * filter->input_pixels * walk.input_pitch;
        walk.channel = slice_start(block, slice);
        walk.channels = slice_start(block, slice + 1) - walk.channel;
        if (chunk == 0 || item != previous + 1) {
            walk.done = 0;
        }
        run_chunk(&walk, sample, chunk);
    }
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct block *block = call->binding;

    (void)error;
    shares_run(call->host, block->threads,
               block->stages[FILTER].samples * block->slices * block->chunks, run_share, call);
    return OPD_OK;
}

static const opd_signature signatures[] = {
    {INPUTS(PIXELS, PACKED, PACKED, PACKED, PACKED, PACKED, PACKED, PIXELS), OUTPUTS(PIXELS)},
};

static const opd_kernel kernels[] = {
    {
        PACKING_KERNEL,
        .name = TWIN("separable_block"),
        .op = "Conv",
        .fuses =
            "[Conv 1x1 [activation]] Conv depthwise [activation] [Conv 1x1 [Add] [activation]]",
        .flags = OPD_KERNEL_THREADED,
        SIGNATURES(signatures),
        .claim = claim,
        .supports = supports,
        .prepare = prepare,
        .bind = bind,
        .run = run,
    },
};

DEFINE_TABLE(block, kernels);

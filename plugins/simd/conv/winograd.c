/* Winograd convolution for windows that are 3x3, with stride 1, in height and width.
 *
 * Tiles of the input are transformed, a block at a time; each point of the transform is then a GEMM
 * over the channels; and the sums are transformed back. A dilated window tiles each of its
 * interleaved grids. Taps along the depth axis stay direct: a tile runs through all slices of its
 * sample, and a table points each output slice at the transformed slices that it needs.
 *
 * The sums of a tile with an outlier are dropped, and it is computed directly; see
 * winograd_outlier.h.
 *
 * A packing holds the bias, and then a packed matrix per point. */
#include "plugins/simd/ukernels/winograd.h"
#include "plugins/simd/conv/conv.h"
#include "plugins/simd/conv/winograd_outlier.h"
#include "plugins/simd/core/partition.h"
#include "plugins/simd/gemm/gemm.h"

#define LINE_FLOATS 16
#define LONG_GEMM (1 << 18) /* multiplications, beside which a checkpoint costs nothing */

/* The GEMM of floats, and that of the level's elements. */
static const struct multiplier {
    int64_t factors; /* in the room of one float */
    void (*run)(const struct gemm *gemm);
    double (*cost)(int64_t rows, int64_t taps, int64_t depth, int64_t columns);
} multipliers[] = {
    {1, BASE(gemm_run), BASE(gemm_cost)},
    {FACTORS, gemm_run, gemm_cost},
};

struct winograd {
    struct conv conv;
    int64_t size;
    int64_t points;
    int64_t across[AXES]; /* tiles */
    int64_t tiles;        /* in all samples */
    struct multiplier multiplier;
    int64_t depth; /* rows of a panel */
    int64_t weight_plane;

    /* With few tiles there is one block, which all threads transform together; they then divide the
     * weights. Otherwise each thread takes whole blocks. */
    bool one_block;
    int64_t threads;
    int64_t blocks;
    int64_t grain;       /* blocks start at its multiples, to fill the microkernel's rows */
    int64_t block_tiles; /* at most */
    int64_t column_step;

    /* The workspace, in floats. Each plane of inputs ends with a row of zeros if slices need one.
     */
    int64_t input_pitch;
    int64_t input_plane;
    int64_t block_floats; /* all planes of inputs, and a flag for each tile */
    int64_t sum_plane;
    int64_t table_floats;
    int64_t thread_floats;
};

/* One thread's view of the workspace. */
struct scratch {
    float *inputs;
    bool *outliers;
    float *sums;
    element *zeros;
    const void **table;
};

struct place {
    int64_t sample;
    int64_t at[AXES]; /* the first output pixel */
    int64_t height;   /* less than the size at the image's border */
    int64_t width;
};

/* An odd number of cache lines, so that the planes fall into different sets. */
static int64_t plane_size(int64_t floats)
{
    return (divide_up(floats, LINE_FLOATS) | 1) * LINE_FLOATS;
}

static opd_status read_winograd(struct winograd *winograd, const opd_call *call, opd_error *error)
{
    const struct window *window = &winograd->conv.window;
    opd_status status = conv_read(&winograd->conv, call, error);

    if (status) {
        return status;
    }
    winograd->size = *(const int64_t *)call->kernel->data;
    winograd->points = (winograd->size + 2) * (winograd->size + 2);
    winograd->tiles = winograd->conv.samples;
    for (int axis = HEIGHT; axis <= WIDTH; axis++) {
        int64_t dilation = window->dilation[axis];
        int64_t period = winograd->size * dilation;

        if (window->kernel[axis] != 3 || window->stride[axis] != 1 || window->groups != 1) {
            return OPD_FAIL(error, OPD_UNSUPPORTED, "it is not 3x3 with stride 1 and one group");
        }
        winograd->across[axis] = window->output[axis] / period * dilation +
                                 least(dilation, window->output[axis] % period);
        winograd->tiles *= winograd->across[axis];
    }
    winograd->multiplier = multipliers[is_narrow_tile(winograd->size)];
    winograd->depth =
        window->kernel[DEPTH] * divide_up(window->input_channels, winograd->multiplier.factors);
    winograd->weight_plane = plane_size(panels_size(winograd->depth, window->output_channels));
    return OPD_OK;
}

static void estimate_for(const struct winograd *winograd, opd_estimate *estimate)
{
    const struct window *window = &winograd->conv.window;
    int64_t rows = winograd->tiles * window->output[DEPTH];
    double gemms = winograd->multiplier.cost(rows, window->kernel[DEPTH], window->input_channels,
                                             window->output_channels);
    double vectors = (double)(winograd->tiles * window->input[DEPTH] *
                                  (divide_up(window->input_channels, LANES) + 1) +
                              rows * (divide_up(window->output_channels, LANES) + 1));

    conv_estimate(&winograd->conv, (double)winograd->points * (gemms + vectors * 1.5),
                  (double)(winograd->points * winograd->weight_plane), estimate);
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct winograd winograd;
    opd_status status = read_winograd(&winograd, call, error);

    if (!status) {
        estimate_for(&winograd, estimate);
    }
    return status;
}

struct packing_job {
    const struct winograd *winograd;
    const float *weights;
    float *to;
};

static void pack_panel(void *context, size_t index)
{
    const struct packing_job *job = context;
    const struct window *window = &job->winograd->conv.window;
    int64_t channels = window->input_channels;
    int64_t slices = window->kernel[DEPTH];
    int64_t column = (int64_t)index * PANEL;
    int64_t width = panel_width(window->output_channels, column);
    int64_t count = least(PANEL, window->output_channels - column);
    int64_t plane = job->winograd->weight_plane;
    float taps[9 * PANEL] = {0};
    float points[MOST_SPAN * MOST_SPAN * PANEL];

    for (int64_t slice = 0; slice < slices; slice++) {
        float *to = job->to + column * job->winograd->depth +
                    slice * (job->winograd->depth / slices) * width;

        for (int64_t channel = 0; channel < channels; channel++) {
            const float *from = job->weights + ((column * channels + channel) * slices + slice) * 9;

            for (int64_t i = 0; i < count; i++, from += channels * slices * 9) {
                for (int64_t tap = 0; tap < 9; tap++) {
                    taps[tap * width + i] = from[tap];
                }
            }
            if (job->winograd->multiplier.factors == 1) {
                transform_weights(job->winograd->size, taps, width, to + channel * width, plane);
                continue;
            }
            transform_weights(job->winograd->size, taps, width, points, width);
            for (int64_t point = 0; point < job->winograd->points; point++) {
                for (int64_t i = 0; i < count; i++) {
                    panel_set(to + point * plane, width, channel, i,
                              element_from(points[point * width + i]));
                }
            }
        }
    }
}

static int64_t bias_size(const struct winograd *winograd)
{
    return round_up(winograd->conv.window.output_channels, LINE_FLOATS);
}

static opd_status prepare(opd_call *call, opd_error *error)
{
    struct winograd winograd;
    opd_status status = read_winograd(&winograd, call, error);

    if (status ||
        (status = packing_new(call, bias_size(&winograd) + winograd.points * winograd.weight_plane,
                              error))) {
        return status;
    }
    int64_t columns = winograd.conv.window.output_channels;
    struct packing_job job = {&winograd, call->inputs[FUSED_INPUT_WEIGHTS]->data,
                              (float *)call->packing + bias_size(&winograd)};

    conv_add_bias(call, 0, columns, call->packing);
    call->host->parallel(call->host, divide_up(columns, PANEL), pack_panel, &job);
    return OPD_OK;
}

static void cut(struct winograd *winograd, const opd_host *host)
{
    const struct window *window = &winograd->conv.window;
    int64_t cache_floats = (int64_t)(host->cache_bytes[1] / sizeof(float));
    int64_t panels = divide_up(window->output_channels, PANEL);
    int64_t slices = window->output[DEPTH];
    int64_t weights = winograd->points * winograd->weight_plane;

    /* Every block reads all the weights again: the farther away they lie, the more rows it needs.
     */
    int64_t least_rows = weights > cache_floats * 32 ? 60 : weights > cache_floats * 8 ? 36 : 18;
    int64_t fitting = cache_floats * 3 / 4 / winograd->points /
                      (window->input_channels / winograd->multiplier.factors + 64);
    int64_t rows = within(fitting / TILE_ROWS * TILE_ROWS, least_rows, 96);

    winograd->one_block = winograd->threads > 1 && panels >= winograd->threads &&
                          winograd->tiles * slices < winograd->threads * least_rows;
    winograd->blocks =
        round_up(divide_up(winograd->tiles, most(1, rows / slices)), winograd->threads);
    winograd->blocks = winograd->one_block ? 1 : least(winograd->blocks, winograd->tiles);
    winograd->grain =
        slices == 1 && winograd->tiles >= 2 * TILE_ROWS * winograd->blocks ? TILE_ROWS : 1;
    winograd->block_tiles = least(
        winograd->tiles, round_up(divide_up(winograd->tiles, winograd->blocks), winograd->grain));

    int64_t columns = cache_floats / 2 / winograd->points / (winograd->block_tiles * slices);
    int64_t parts = divide_up(panels, within(columns, PANEL, MOST_TILE_CHANNELS) / PANEL);

    if (winograd->one_block) {
        parts = round_up(most(parts, 4 * winograd->threads), winograd->threads);
    }
    /* It is also the pitch of the sums, where gaps would leave sets of the cache unused. */
    winograd->column_step =
        least(divide_up(panels, parts) * PANEL, round_up(window->output_channels, LINE_FLOATS));
}

static opd_status bind(opd_call *call, opd_error *error)
{
    struct winograd winograd;
    const struct window *window = &winograd.conv.window;
    opd_estimate estimate;
    opd_status status = read_winograd(&winograd, call, error);

    if (status) {
        return status;
    }
    estimate_for(&winograd, &estimate);
    winograd.threads = partition_threads(call->host, estimate.cost);
    cut(&winograd, call->host);

    int64_t rows = winograd.block_tiles * window->output[DEPTH];

    winograd.input_pitch =
        round_up(divide_up(window->input_channels, winograd.multiplier.factors), LINE_FLOATS);
    winograd.input_plane =
        plane_size((winograd.block_tiles * window->input[DEPTH] + 1) * winograd.input_pitch);
    winograd.block_floats = winograd.points * winograd.input_plane +
                            aligned_bytes(winograd.block_tiles, sizeof(bool)) / 4;
    winograd.sum_plane = plane_size(rows * winograd.column_step);
    winograd.table_floats = aligned_bytes(rows * window->kernel[DEPTH], sizeof(float *)) / 4;
    winograd.thread_floats =
        winograd.points * winograd.sum_plane + winograd.input_pitch + winograd.table_floats;
    call->workspace_bytes =
        sizeof(float) * (winograd.threads * winograd.thread_floats +
                         (winograd.one_block ? 1 : winograd.threads) * winograd.block_floats);
    return binding_new(call, &winograd, sizeof winograd, error);
}

static struct scratch scratch_of(const opd_call *call, int64_t thread)
{
    const struct winograd *winograd = call->binding;
    float *workspace = call->workspace;
    struct scratch scratch = {
        .inputs = workspace + winograd->threads * winograd->thread_floats +
                  (winograd->one_block ? 0 : thread) * winograd->block_floats,
        .sums = workspace + thread * winograd->thread_floats,
    };

    float *zeros = scratch.sums + winograd->points * winograd->sum_plane;

    scratch.outliers = (bool *)(scratch.inputs + winograd->points * winograd->input_plane);
    scratch.zeros = (element *)zeros;
    scratch.table = (const void **)(zeros + winograd->input_pitch);
    memset(scratch.zeros, 0, winograd->input_pitch * sizeof(float));
    return scratch;
}

INLINE int64_t tile_start(const struct winograd *winograd, int axis, int64_t index)
{
    int64_t dilation = winograd->conv.window.dilation[axis];

    return dilation == 1 ? index * winograd->size
                         : index / dilation * winograd->size * dilation + index % dilation;
}

INLINE int64_t tile_extent(const struct winograd *winograd, int axis, int64_t start)
{
    int64_t dilation = winograd->conv.window.dilation[axis];
    int64_t left = winograd->conv.window.output[axis] - start;

    return least(winograd->size, dilation == 1 ? left : divide_up(left, dilation));
}

INLINE struct place locate(const struct winograd *winograd, int64_t tile)
{
    int64_t row = tile / winograd->across[WIDTH];
    int64_t y = tile_start(winograd, HEIGHT, row % winograd->across[HEIGHT]);
    int64_t x = tile_start(winograd, WIDTH, tile % winograd->across[WIDTH]);

    return (struct place){
        .sample = row / winograd->across[HEIGHT],
        .at = {[HEIGHT] = y, [WIDTH] = x},
        .height = tile_extent(winograd, HEIGHT, y),
        .width = tile_extent(winograd, WIDTH, x),
    };
}

INLINE void find_inputs_as(int span, struct input_tile *tile, const opd_call *call,
                           const element *zeros, const struct place *place, int64_t z)
{
    const struct window *window = &((const struct winograd *)call->binding)->conv.window;
    const element *input = call->inputs[FUSED_INPUT_X]->data;
    int64_t pitch = pixel_pitch(call->inputs[FUSED_INPUT_X]);
    int64_t first_line = (place->sample * window->input[DEPTH] + z) * window->input[HEIGHT];
    int64_t left = tap_position(window, WIDTH, place->at[WIDTH], 0);
    int64_t y = tap_position(window, HEIGHT, place->at[HEIGHT], 0);

    for (int i = 0; i < span; i++, y += window->dilation[HEIGHT]) {
        int64_t width = is_inside(y, window->input[HEIGHT]) ? window->input[WIDTH] : 0;
        int64_t x = left;
        int64_t at = ((first_line + y) * width + x) * pitch;

        UNROLL
        for (int j = 0; j < span; j++) {
            tile->pixels[i * span + j] = is_inside(x, width) ? input + at : zeros;
            x += window->dilation[WIDTH];
            at += window->dilation[WIDTH] * pitch;
        }
    }
    tile->channels = window->input_channels;
    tile->height = place->height;
    tile->width = place->width;
}

/* Of slice `z` of the input. */
INLINE void find_inputs(struct input_tile *tile, const opd_call *call, const element *zeros,
                        const struct place *place, int64_t z)
{
    if (((const struct winograd *)call->binding)->size == 2) {
        find_inputs_as(4, tile, call, zeros, place, z);
    } else {
        find_inputs_as(6, tile, call, zeros, place, z);
    }
}

/* Transforms all slices of a tile, as tile `slot` of its block. */
static void spread_tile(const opd_call *call, const struct scratch *scratch, int64_t tile,
                        int64_t slot)
{
    const struct winograd *winograd = call->binding;
    int64_t next = winograd->size * pixel_pitch(call->inputs[FUSED_INPUT_X]);
    int64_t slices = winograd->conv.window.input[DEPTH];
    struct place place = locate(winograd, tile);
    struct input_tile inputs;
    bool outlier = false;

    for (int64_t z = 0; z < slices; z++) {
        find_inputs(&inputs, call, scratch->zeros, &place, z);

        float squares =
            transform_input(winograd->size, inputs.pixels, next, inputs.channels,
                            scratch->inputs + (slot * slices + z) * winograd->input_pitch,
                            winograd->input_plane * winograd->multiplier.factors);

        outlier |= has_outlier(winograd->size, &inputs, squares);
    }
    scratch->outliers[slot] = outlier;
}

static float *zero_row(const struct winograd *winograd, const struct scratch *scratch)
{
    return scratch->inputs +
           winograd->block_tiles * winograd->conv.window.input[DEPTH] * winograd->input_pitch;
}

static void clear_zero_rows(const struct winograd *winograd, const struct scratch *scratch)
{
    const struct window *window = &winograd->conv.window;

    for (int64_t point = 0;
         (window->pad_begin[DEPTH] || window->pad_end[DEPTH]) && point < winograd->points;
         point++) {
        memset(zero_row(winograd, scratch) + point * winograd->input_plane, 0,
               winograd->input_pitch * sizeof(float));
    }
}

static void index_slices(const struct winograd *winograd, const struct scratch *scratch)
{
    const struct window *window = &winograd->conv.window;
    const void **entry = scratch->table;

    for (int64_t tap = 0; tap < window->kernel[DEPTH]; tap++) {
        for (int64_t slot = 0; slot < winograd->block_tiles; slot++) {
            for (int64_t slice = 0; slice < window->output[DEPTH]; slice++) {
                int64_t z = tap_position(window, DEPTH, slice, tap);

                *entry++ = is_inside(z, window->input[DEPTH])
                               ? scratch->inputs +
                                     (slot * window->input[DEPTH] + z) * winograd->input_pitch
                               : zero_row(winograd, scratch);
            }
        }
    }
}

static void multiply_points(const opd_call *call, const struct scratch *scratch, int64_t tiles,
                            int64_t column, int64_t columns)
{
    const struct winograd *winograd = call->binding;
    const struct window *window = &winograd->conv.window;
    const float *bias = call->packing;
    const float *weights = bias + bias_size(winograd);
    int64_t depth = winograd->depth;
    int64_t next_column = column + columns < window->output_channels ? column + columns : 0;
    struct gemm gemm = {
        .rows = tiles * window->output[DEPTH],
        .taps = window->kernel[DEPTH],
        .depth = window->input_channels,
        .columns = round_up(columns, LANES),
        .table = scratch->table,
        .table_pitch = winograd->block_tiles * window->output[DEPTH],
        .target.pitch = winograd->column_step,
        .cache_bytes = call->host->cache_bytes[1],
        .ahead_count = panels_size(depth, columns),
    };
    bool is_long = gemm.rows * depth * columns >= LONG_GEMM;

    for (int64_t point = 0; point < winograd->points; point++) {
        if (is_long && !call->host->checkpoint(call->host)) {
            return;
        }
        gemm.shift = point * winograd->input_plane * winograd->multiplier.factors;
        gemm.weights = weights + point * winograd->weight_plane + column * depth;
        gemm.bias = point == bias_point(winograd->size) ? bias + column : NULL;
        gemm.target.output = scratch->sums + point * winograd->sum_plane;
        gemm.ahead = point + 1 < winograd->points ? gemm.weights + winograd->weight_plane
                                                  : weights + next_column * depth;
        winograd->multiplier.run(&gemm);
    }
}

/* One slice of an output tile, for one block of its channels. */
static void finish_directly(const opd_call *call, const struct scratch *scratch, int64_t index,
                            int64_t slice, int64_t column, const struct output_tile *tile)
{
    const struct winograd *winograd = call->binding;
    const struct window *window = &winograd->conv.window;
    const float *bias = call->packing;
    int64_t columns = least(winograd->column_step, window->output_channels - column);
    struct place place = locate(winograd, index);
    struct input_tile inputs;
    _Alignas(OPD_ALIGNMENT) float sums[TILE_SUMS];

    for (int64_t at = 0; at < TILE_SUMS; at += MOST_TILE_CHANNELS) {
        memcpy(sums + at, bias + column, round_up(columns, LANES) * sizeof *sums);
    }
    for (int64_t tap = 0; tap < window->kernel[DEPTH]; tap++) {
        int64_t z = tap_position(window, DEPTH, slice, tap);

        if (!is_inside(z, window->input[DEPTH])) {
            continue;
        }
        find_inputs(&inputs, call, scratch->zeros, &place, z);
        for (int64_t i = 0; i < columns; i += LANES) {
            int64_t panel = column + i / PANEL * PANEL;
            int64_t width = panel_width(window->output_channels, panel);
            const float *weights = bias + bias_size(winograd) + panel * winograd->depth +
                                   tap * (winograd->depth / window->kernel[DEPTH]) * width;

            convolve_directly(winograd->size, &inputs, weights + i % PANEL, width,
                              winograd->weight_plane, sums + i);
        }
    }
    tile_finish(sums, columns, &winograd->conv.epilogue, tile);
}

/* Takes a transformed block through to the output, for one block of its channels. */
static void finish_block(const opd_call *call, const struct scratch *scratch, int64_t first,
                         int64_t tiles, int64_t column)
{
    const struct winograd *winograd = call->binding;
    const struct window *window = &winograd->conv.window;
    const int64_t *output = window->output;
    const int64_t *dilation = window->dilation;
    int64_t columns = least(winograd->column_step, window->output_channels - column);
    struct epilogue_target whole = conv_target(call);
    const float *sums = scratch->sums;

    multiply_points(call, scratch, tiles, column, columns);
    for (int64_t slot = 0; slot < tiles; slot++) {
        struct place place = locate(winograd, first + slot);
        struct output_tile tile = {
            .row_pitch = dilation[HEIGHT] * output[WIDTH] * whole.pitch,
            .residual_row_pitch = dilation[HEIGHT] * output[WIDTH] * whole.residual_pitch,
            .height = place.height,
            .width = place.width,
        };

        for (int64_t z = 0; z < output[DEPTH]; z++, sums += winograd->column_step) {
            int64_t line = (place.sample * output[DEPTH] + z) * output[HEIGHT] + place.at[HEIGHT];

            tile.target = target_at(&whole, line * output[WIDTH] + place.at[WIDTH], column);
            tile.target.pitch *= dilation[WIDTH];
            tile.target.residual_pitch *= dilation[WIDTH];
            if (scratch->outliers[slot]) {
                finish_directly(call, scratch, first + slot, z, column, &tile);
            } else {
                transform_output(winograd->size, sums, winograd->sum_plane, columns,
                                 &winograd->conv.epilogue, &tile);
            }
        }
    }
}

static int64_t block_start(const struct winograd *winograd, int64_t block)
{
    int64_t grains = divide_up(winograd->tiles, winograd->grain);

    return least(winograd->tiles, part_start(grains, winograd->blocks, block) * winograd->grain);
}

static void run_blocks(const void *context, struct partition *partition)
{
    const opd_call *call = context;
    const struct winograd *winograd = call->binding;
    struct scratch scratch = scratch_of(call, partition->thread);

    clear_zero_rows(winograd, &scratch);
    index_slices(winograd, &scratch);
    for (int64_t block; partition_take(partition, &block);) {
        int64_t first = block_start(winograd, block);
        int64_t tiles = block_start(winograd, block + 1) - first;

        for (int64_t slot = 0; slot < tiles; slot++) {
            spread_tile(call, &scratch, first + slot, slot);
        }
        for (int64_t column = 0; column < winograd->conv.window.output_channels;
             column += winograd->column_step) {
            finish_block(call, &scratch, first, tiles, column);
        }
    }
}

static void run_tiles(const void *context, struct partition *partition)
{
    const opd_call *call = context;
    struct scratch scratch = scratch_of(call, partition->thread);

    for (int64_t tile; partition_take(partition, &tile);) {
        if (tile == 0) {
            clear_zero_rows(call->binding, &scratch);
        }
        spread_tile(call, &scratch, tile, tile);
    }
}

static void run_columns(const void *context, struct partition *partition)
{
    const opd_call *call = context;
    const struct winograd *winograd = call->binding;
    struct scratch scratch = scratch_of(call, partition->thread);

    index_slices(winograd, &scratch);
    for (int64_t part; partition_take(partition, &part);) {
        finish_block(call, &scratch, 0, winograd->tiles, part * winograd->column_step);
    }
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct winograd *winograd = call->binding;
    int64_t parts = divide_up(winograd->conv.window.output_channels, winograd->column_step);

    (void)error;
    if (winograd->one_block) {
        partition_run(call->host, winograd->threads, winograd->tiles, run_tiles, call);
        partition_run(call->host, winograd->threads, parts, run_columns, call);
    } else {
        partition_run(call->host, winograd->threads, winograd->blocks, run_blocks, call);
    }
    return OPD_OK;
}

static const opd_signature signatures[] = {
    {INPUTS(PIXELS, PACKED, PACKED, PACKED, PIXELS_WITH(OPD_OPERAND_IN_PLACE)),
     OUTPUTS(EITHER_PIXELS)},
};

#define WINOGRAD_KERNEL(size)                                                                      \
    {                                                                                              \
        PACKING_KERNEL,                                                                            \
            .name = WITH_DTYPE("winograd_" #size "x" #size), .op = "Conv",                         \
            .fuses = "Conv" CONV_FUSES, .flags = OPD_KERNEL_THREADED | OPD_KERNEL_WINOGRAD,        \
            SIGNATURES(signatures), .data = &(const int64_t){size}, .claim = conv_claim,           \
            .supports = supports, .prepare = prepare, .bind = bind, .run = run,                    \
    }

static const opd_kernel kernels[] = {WINOGRAD_KERNEL(2), WINOGRAD_KERNEL(4)};

DEFINE_TABLE(winograd, kernels);

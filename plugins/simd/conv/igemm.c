#include "plugins/simd/layer.h"

#include "plugins/simd/shares.h"

#define ITEMS_PER_THREAD 8 /* so that threads finish close together */

struct layer {
    struct conv conv;
    bool pointwise;
    bool columns_outer; /* each thread streams its own weights, and all read the whole input */
    int64_t threads;
    int64_t rows;
    int64_t row_blocks;
    int64_t column_step;
    int64_t column_blocks; /* of one group */
    int64_t zero_bytes;
    int64_t table_bytes; /* of one thread */
};

struct packing_job {
    const struct conv *conv;
    const float *weights;
    float *to;
};

static void pack_panel(void *context, size_t index)
{
    const struct packing_job *job = context;
    const struct conv *conv = job->conv;
    int64_t columns = conv->group_outputs;
    int64_t depth = conv->taps * conv->group_inputs;
    int64_t group = (int64_t)index / divide_up(columns, PANEL);
    int64_t column = (int64_t)index % divide_up(columns, PANEL) * PANEL;
    const float *from = job->weights + (group * columns + column) * depth;
    float *to = job->to + group * layer_group_size(conv) + panels_size(1, columns) +
                column * layer_depth(conv);
    int64_t width = panel_width(columns, column);
    int64_t count = least(PANEL, columns - column);

    for (int64_t tap = 0; tap < conv->taps; tap++) {
        float *rows = to + tap / conv->run * panel_rows(conv->run * conv->group_inputs) * width;
        int64_t first = tap % conv->run * conv->group_inputs;

        for (int64_t k = 0; k < conv->group_inputs; k++) {
            for (int64_t i = 0; i < count; i++) {
                panel_set(rows, width, first + k, i,
                          element_from(from[i * depth + k * conv->taps + tap]));
            }
        }
    }
}

void layer_pack(const opd_host *host, const struct conv *conv, const float *weights,
                const float *bias, float *to)
{
    struct packing_job job = {conv, weights, to};
    int64_t columns = conv->group_outputs;

    host->parallel(host, conv->window.groups * divide_up(columns, PANEL), pack_panel, &job);
    for (int64_t group = 0; bias && group < conv->window.groups; group++) {
        memcpy(to + group * layer_group_size(conv), bias + group * columns, columns * sizeof *to);
    }
}

opd_status layer_prepare(opd_call *call, const struct conv *conv, opd_error *error)
{
    opd_status status = packing_new(call, conv->window.groups * layer_group_size(conv), error);

    if (status) {
        return status;
    }
    layer_pack(call->host, conv, call->inputs[TAIL_INPUT_WEIGHTS]->data, NULL, call->packing);
    for (int64_t group = 0; group < conv->window.groups; group++) {
        conv_add_bias(call, group * conv->group_outputs, conv->group_outputs,
                      (float *)call->packing + group * layer_group_size(conv));
    }
    return OPD_OK;
}

void layer_estimate(const struct conv *conv, opd_estimate *estimate)
{
    double groups = (double)conv->window.groups;
    int64_t rows = conv->samples * conv->output_pixels;

    /* A very low tile waits for its weights anyway, so its latency costs nothing more. */
    double each = product_cost(most(rows, 4), conv->taps, conv->group_inputs, conv->group_outputs) *
                  (double)least(rows, 4) / 4;

    conv_estimate(conv, groups * each, groups * (double)layer_group_size(conv), estimate);
}

static void cut(struct layer *layer, int64_t cache_floats)
{
    const struct conv *conv = &layer->conv;
    int64_t groups = conv->window.groups;
    int64_t depth = layer_depth(conv);
    int64_t panels = divide_up(conv->group_outputs, PANEL);
    int64_t tiles = divide_up(layer->rows, TILE_ROWS);
    int64_t wanted = layer->threads > 1 ? layer->threads * ITEMS_PER_THREAD : 1;

    /* One block of weights is in use while the next arrives. */
    int64_t blocks = divide_up(panels, most(1, cache_floats / 4 / (depth * PANEL)));

    if (panels * PANEL * depth <= cache_floats / 2) {
        blocks = 1;
    }
    layer->columns_outer =
        layer->rows < conv->taps * conv->group_outputs && groups * panels >= layer->threads * 2;
    if (layer->columns_outer) {
        layer->row_blocks = divide_up(tiles, 64);
        blocks = most(blocks, divide_up(wanted, groups * layer->row_blocks));
    } else {
        int64_t row_floats = conv->window.input_channels / FACTORS + 2 * conv->taps;

        layer->row_blocks =
            divide_up(tiles, within(cache_floats / 3 / row_floats / TILE_ROWS, 12, 32));
    }
    layer->column_step = divide_up(panels, least(blocks, panels)) * PANEL;
    if (layer->rows <= PAIRED_ROWS && panels >= 2 * layer->threads) {
        layer->column_step = round_up(layer->column_step, 2 * PANEL);
    }
    layer->column_blocks = divide_up(conv->group_outputs, layer->column_step);
    layer->row_blocks = most(layer->row_blocks, divide_up(wanted, groups * layer->column_blocks));
    if (!layer->columns_outer) {
        layer->row_blocks = round_up(layer->row_blocks, layer->threads);
    }
    layer->row_blocks = within(tiles / 2, 1, layer->row_blocks);
}

opd_status layer_bind(opd_call *call, const struct conv *conv, opd_error *error)
{
    opd_estimate estimate;

    layer_estimate(conv, &estimate);
    struct layer layer = {
        .conv = *conv,
        .pointwise = conv_is_pointwise(conv),
        .threads = shares_threads(call->host, estimate.cost),
        .rows = conv->samples * conv->output_pixels,
    };

    cut(&layer, (int64_t)(call->host->cache_bytes[1] / sizeof(float)));
    if (!layer.pointwise) {
        int64_t rows = divide_up(divide_up(layer.rows, TILE_ROWS), layer.row_blocks) * TILE_ROWS;

        layer.zero_bytes = aligned_bytes(conv->window.input_channels, sizeof(element));
        layer.table_bytes = aligned_bytes(rows * conv->taps, sizeof(float *));
    }
    call->workspace_bytes = layer.threads * (layer.zero_bytes + layer.table_bytes);
    return binding_new(call, &layer, sizeof layer, error);
}

struct job {
    const opd_call *call;
    int64_t input_pitch;
    struct target target;
};

static int64_t block_row(const struct layer *layer, int64_t block)
{
    int64_t tiles = divide_up(layer->rows, TILE_ROWS);

    return least(layer->rows, part_start(tiles, layer->row_blocks, block) * TILE_ROWS);
}

/* Weights lie in the order of their blocks, so the next block starts where this one ends. */
static void look_ahead(struct product *product, const struct layer *layer, const float *packing,
                       int64_t row_block)
{
    int64_t depth = layer_depth(&layer->conv);
    const float *next = product->weights + panels_size(depth, product->columns);
    const float *end = packing + layer->conv.window.groups * layer_group_size(&layer->conv);
    int64_t count = least(layer->column_step * depth, end - next);

    if (layer->rows <= PAIRED_ROWS) {
        return; /* it reads its own weights as fast as memory gives them */
    }
    if (layer->columns_outer) {
        product->ahead_count = count / layer->row_blocks;
        product->ahead = next + row_block * product->ahead_count;
    } else if (layer->column_blocks > 1) {
        product->ahead_count = count > 0 ? count : layer->column_step * depth;
        product->ahead = count > 0 ? next : packing;
    }
}

static void run_share(const void *context, struct share *share)
{
    const struct job *job = context;
    const opd_call *call = job->call;
    const struct layer *layer = call->binding;
    const struct conv *conv = &layer->conv;
    const element *input = call->inputs[TAIL_INPUT_X]->data;
    int64_t blocks = conv->window.groups * layer->column_blocks;
    int64_t indexed = -1;
    char *zeros = NULL;
    const void **table = NULL;

    if (!layer->pointwise) {
        zeros = (char *)call->workspace + share->thread * (layer->zero_bytes + layer->table_bytes);
        table = (const void **)(zeros + layer->zero_bytes);
        memset(zeros, 0, layer->zero_bytes);
    }
    for (int64_t item; share_take(share, &item);) {
        int64_t row_block = layer->columns_outer ? item % layer->row_blocks : item / blocks;
        int64_t block = layer->columns_outer ? item / layer->row_blocks : item % blocks;
        int64_t group = block / layer->column_blocks;
        int64_t column = block % layer->column_blocks * layer->column_step;
        int64_t row = block_row(layer, row_block);
        int64_t rows = block_row(layer, row_block + 1) - row;
        const float *bias = (const float *)call->packing + group * layer_group_size(conv);
        struct product product = {
            .rows = rows,
            .taps = conv->taps,
            .depth = conv->group_inputs,
            .columns = least(layer->column_step, conv->group_outputs - column),
            .table = table,
            .table_pitch = rows,
            .shift = group * conv->group_inputs,
            .input = table ? NULL : input + row * job->input_pitch,
            .input_pitch = job->input_pitch,
            .weights = bias + panels_size(1, conv->group_outputs) + column * layer_depth(conv),
            .bias = bias + column,
            .target = target_at(&job->target, row, group * conv->group_outputs + column),
            .epilogue = &conv->epilogue,
            .cache_bytes = call->host->cache_bytes[1],
        };

        if (table && indexed != row_block) {
            conv_index(conv, input, job->input_pitch, zeros, row, rows, table);
            indexed = row_block;
        }
        look_ahead(&product, layer, call->packing, row_block);
        product_run(&product);
    }
}

void layer_run(const opd_call *call, int64_t input_pitch, const struct target *target)
{
    const struct layer *layer = call->binding;
    struct job job = {call, input_pitch, *target};

    shares_run(call->host, layer->threads,
               layer->row_blocks * layer->conv.window.groups * layer->column_blocks, run_share,
               &job);
}

#include "plugins/simd/conv/igemm.h"

#include "plugins/simd/core/partition.h"

#define ITEMS_PER_THREAD 8 /* so that threads finish close together */
#define INDEX_COST 0.25    /* nanoseconds for each pointer in a table */

struct igemm {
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
    float *to = job->to + group * igemm_group_size(conv) + panels_size(1, columns) +
                column * igemm_depth(conv);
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

void igemm_pack(const opd_host *host, const struct conv *conv, const float *weights,
                const float *bias, float *to)
{
    struct packing_job job = {conv, weights, to};
    int64_t columns = conv->group_outputs;

    host->parallel(host, conv->window.groups * divide_up(columns, PANEL), pack_panel, &job);
    for (int64_t group = 0; bias && group < conv->window.groups; group++) {
        memcpy(to + group * igemm_group_size(conv), bias + group * columns, columns * sizeof *to);
    }
}

opd_status igemm_prepare(opd_call *call, const struct conv *conv, opd_error *error)
{
    opd_status status = packing_new(call, conv->window.groups * igemm_group_size(conv), error);

    if (status) {
        return status;
    }
    igemm_pack(call->host, conv, call->inputs[FUSED_INPUT_WEIGHTS]->data, NULL, call->packing);
    for (int64_t group = 0; group < conv->window.groups; group++) {
        conv_add_bias(call, group * conv->group_outputs, conv->group_outputs,
                      (float *)call->packing + group * igemm_group_size(conv));
    }
    return OPD_OK;
}

void igemm_estimate(const struct conv *conv, opd_estimate *estimate)
{
    double groups = (double)conv->window.groups;
    int64_t rows = conv->samples * conv->output_pixels;

    /* A very low tile waits for its weights anyway, so its latency costs nothing more. */
    double each = gemm_cost(most(rows, 4), conv->taps, conv->group_inputs, conv->group_outputs) *
                  (double)least(rows, 4) / 4;
    double indexing = conv_is_pointwise(conv) ? 0 : INDEX_COST * (double)(rows * conv->taps);

    conv_estimate(conv, groups * each + indexing, groups * (double)igemm_group_size(conv),
                  estimate);
}

static void choose_blocks(struct igemm *igemm, int64_t cache_floats, double cost)
{
    const struct conv *conv = &igemm->conv;
    int64_t groups = conv->window.groups;
    int64_t depth = igemm_depth(conv);
    int64_t panels = divide_up(conv->group_outputs, PANEL);
    int64_t tiles = divide_up(igemm->rows, TILE_ROWS);
    int64_t wanted = igemm->threads > 1 ? igemm->threads * ITEMS_PER_THREAD : 1;

    /* One block of weights is in use while the next arrives. */
    int64_t blocks = divide_up(panels, most(1, cache_floats / 4 / (depth * PANEL)));

    if (panels * PANEL * depth <= cache_floats / 2) {
        blocks = 1;
    }
    igemm->columns_outer =
        igemm->rows < conv->taps * conv->group_outputs && groups * panels >= igemm->threads * 2;
    if (igemm->columns_outer) {
        igemm->row_blocks = divide_up(tiles, 64);
        blocks = most(blocks, divide_up(wanted, groups * igemm->row_blocks));
    } else {
        int64_t row_floats = conv->window.input_channels / FACTORS + 2 * conv->taps;

        igemm->row_blocks =
            divide_up(tiles, within(cache_floats / 3 / row_floats / TILE_ROWS, 12, 32));
    }
    igemm->column_step = divide_up(panels, least(blocks, panels)) * PANEL;
    if (igemm->rows <= PAIRED_ROWS && panels >= 2 * igemm->threads) {
        igemm->column_step = round_up(igemm->column_step, 2 * PANEL);
    }
    igemm->column_blocks = divide_up(conv->group_outputs, igemm->column_step);
    wanted = most(wanted, partition_least_items(cost));
    igemm->row_blocks = most(igemm->row_blocks, divide_up(wanted, groups * igemm->column_blocks));
    if (!igemm->columns_outer) {
        igemm->row_blocks = round_up(igemm->row_blocks, igemm->threads);
    }
    igemm->row_blocks = within(tiles / 2, 1, igemm->row_blocks);
}

opd_status igemm_bind(opd_call *call, const struct conv *conv, opd_error *error)
{
    opd_estimate estimate;

    igemm_estimate(conv, &estimate);
    struct igemm igemm = {
        .conv = *conv,
        .pointwise = conv_is_pointwise(conv),
        .threads = partition_threads(call->host, estimate.cost),
        .rows = conv->samples * conv->output_pixels,
    };

    choose_blocks(&igemm, (int64_t)(call->host->cache_bytes[1] / sizeof(float)), estimate.cost);
    if (!igemm.pointwise) {
        int64_t rows = divide_up(divide_up(igemm.rows, TILE_ROWS), igemm.row_blocks) * TILE_ROWS;

        igemm.zero_bytes = aligned_bytes(conv->window.input_channels, sizeof(element));
        igemm.table_bytes = aligned_bytes(rows * conv->taps, sizeof(float *));
    }
    call->workspace_bytes = igemm.threads * (igemm.zero_bytes + igemm.table_bytes);
    return binding_new(call, &igemm, sizeof igemm, error);
}

struct job {
    const opd_call *call;
    int64_t input_pitch;
    struct epilogue_target target;
};

static int64_t block_row(const struct igemm *igemm, int64_t block)
{
    int64_t tiles = divide_up(igemm->rows, TILE_ROWS);

    return least(igemm->rows, part_start(tiles, igemm->row_blocks, block) * TILE_ROWS);
}

/* Weights lie in the order of their blocks, so the next block starts where this one ends. If there
 * is only one, it stays in the cache, and what has yet to come is the output. */
static void look_ahead(struct gemm *gemm, const struct igemm *igemm, const float *packing,
                       int64_t row_block)
{
    int64_t depth = igemm_depth(&igemm->conv);
    const float *next = gemm->weights + panels_size(depth, gemm->columns);
    const float *end = packing + igemm->conv.window.groups * igemm_group_size(&igemm->conv);
    int64_t count = least(igemm->column_step * depth, end - next);

    if (igemm->rows <= PAIRED_ROWS) {
        return; /* it reads its own weights as fast as memory gives them */
    }
    if (igemm->columns_outer) {
        gemm->ahead_count = count / igemm->row_blocks;
        gemm->ahead = next + row_block * gemm->ahead_count;
    } else if (igemm->column_blocks > 1) {
        gemm->ahead_count = count > 0 ? count : igemm->column_step * depth;
        gemm->ahead = count > 0 ? next : packing;
    } else if (row_block + 1 < igemm->row_blocks) {
        igemm_fetch_next_output(gemm);
    }
}

static void run_partition(const void *context, struct partition *partition)
{
    const struct job *job = context;
    const opd_call *call = job->call;
    const struct igemm *igemm = call->binding;
    const struct conv *conv = &igemm->conv;
    const element *input = call->inputs[FUSED_INPUT_X]->data;
    int64_t blocks = conv->window.groups * igemm->column_blocks;
    int64_t indexed = -1;
    char *zeros = NULL;
    const void **table = NULL;

    if (!igemm->pointwise) {
        zeros =
            (char *)call->workspace + partition->thread * (igemm->zero_bytes + igemm->table_bytes);
        table = (const void **)(zeros + igemm->zero_bytes);
        memset(zeros, 0, igemm->zero_bytes);
    }
    for (int64_t item; partition_take(partition, &item);) {
        int64_t row_block = igemm->columns_outer ? item % igemm->row_blocks : item / blocks;
        int64_t block = igemm->columns_outer ? item / igemm->row_blocks : item % blocks;
        int64_t group = block / igemm->column_blocks;
        int64_t column = block % igemm->column_blocks * igemm->column_step;
        int64_t row = block_row(igemm, row_block);
        int64_t rows = block_row(igemm, row_block + 1) - row;
        const float *bias = (const float *)call->packing + group * igemm_group_size(conv);
        struct gemm gemm = {
            .rows = rows,
            .taps = conv->taps,
            .depth = conv->group_inputs,
            .columns = least(igemm->column_step, conv->group_outputs - column),
            .table = table,
            .table_pitch = rows,
            .shift = group * conv->group_inputs,
            .input = table ? NULL : input + row * job->input_pitch,
            .input_pitch = job->input_pitch,
            .weights = bias + panels_size(1, conv->group_outputs) + column * igemm_depth(conv),
            .bias = bias + column,
            .target = target_at(&job->target, row, group * conv->group_outputs + column),
            .epilogue = &conv->epilogue,
            .cache_bytes = call->host->cache_bytes[1],
        };

        if (table && indexed != row_block) {
            conv_index(conv, input, job->input_pitch, zeros, row, rows, table);
            indexed = row_block;
        }
        look_ahead(&gemm, igemm, call->packing, row_block);
        gemm_run(&gemm);
    }
}

void igemm_run(const opd_call *call, int64_t input_pitch, const struct epilogue_target *target)
{
    const struct igemm *igemm = call->binding;
    struct job job = {call, input_pitch, *target};

    partition_run(call->host, igemm->threads,
                  igemm->row_blocks * igemm->conv.window.groups * igemm->column_blocks,
                  run_partition, &job);
}

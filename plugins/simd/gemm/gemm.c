#include "plugins/simd/product.h"

#include "plugins/simd/tile.h"

#include <math.h>

#define STRIP 256     /* columns whose sums wait on the stack for an epilogue */
#define PIECE_ROWS 96 /* rows whose sums wait there between pieces of a panel */
#define BAND 24       /* rows that get their whole panels, and then the rest of their columns */

static const float no_bias[2 * PANEL];

/* The last tiles share what is left, since one of few rows waits for its own multiply-adds. */
INLINE int64_t next_height(int64_t left)
{
    static const uint8_t heights[] = {0, 1, 2, 3, 4, 5, 6, 4, 4, 5, 5,
                                      6, 6, 5, 5, 5, 6, 6, 6, 5, 5};

    return left < (int64_t)sizeof heights ? heights[left] : TILE_ROWS;
}

static int64_t panel_depth(const struct product *product)
{
    return product->taps * panel_rows(product->depth);
}

INLINE void aim_at_rows(struct tile *tile, const struct product *product, int64_t first_tap,
                        int64_t row, int64_t height)
{
    if (product->table) {
        tile->table = product->table + first_tap * product->table_pitch + row;
        return;
    }
    for (int64_t i = 0; i < height; i++) {
        tile->inputs[i] = (const element *)product->input + (row + i) * product->input_pitch;
    }
    tile->table = tile->inputs;
}

INLINE void start_from_bias(struct tile *tile, const struct product *product, int64_t column,
                            int64_t vectors)
{
    tile->start = product->bias ? product->bias + column : no_bias;
    tile->start_pitch = 0;
    tile->start_step = product->bias ? vectors * LANES : 0;
}

/* Has the tile write plain sums. */
INLINE void aim_at_sums(struct tile *tile, float *sums, int64_t pitch)
{
    tile->target = (struct target){.output = sums, .pitch = pitch};
    tile->has_low = false;
    tile->has_high = false;
}

static bool ends_in_registers(const struct product *product)
{
    return !product->epilogue || epilogue_is_simple(product->epilogue);
}

/* Runs the tile into the output. Unless it ends in registers, it has room for TILE_ROWS * STRIP. */
INLINE void complete(struct tile *tile, const struct product *product, int64_t row, int64_t height,
                     int64_t column, int64_t columns, int64_t vectors)
{
    if (ends_in_registers(product)) {
        tile->columns = columns;
        tile->target = target_at(&product->target, row, column);
        tile->has_low = tile->low > -INFINITY;
        tile->has_high = tile->high < INFINITY;
        tile_kernels[height - 1][vectors - 1](tile);
        return;
    }
    _Alignas(LINE) float sums[TILE_ROWS * STRIP];
    struct target target = target_at(&product->target, row, column);

    tile->columns = round_up(columns, LANES);
    aim_at_sums(tile, sums, tile->columns);
    tile_kernels[height - 1][vectors - 1](tile);
    epilogue_run(product->epilogue, &target, sums, tile->columns, tile->repeats * height, columns);
}

/* With rows enough, one stream suffices for what the caller asks, and the other leads the input. */
static bool streams_input(const struct product *product)
{
    return !product->table && product->rows >= 4 * TILE_ROWS && product->input_pitch > 0 &&
           product->input_pitch <= 2 * product->depth;
}

static struct stream stream_over(const void *start, int64_t floats, int64_t prefetches)
{
    if (!start || prefetches == 0) {
        return (struct stream){(uintptr_t)no_bias, 0};
    }
    return (struct stream){(uintptr_t)start, least(LINE, divide_up(floats * 4, prefetches))};
}

static void aim_streams(struct tile *tile, const struct product *product, bool whole)
{
    int64_t each = divide_up(product->columns, PANEL) * product->taps *
                   (product->depth / FACTORS / TILE_STEP) * PREFETCHES;
    int64_t all = each * divide_up(product->rows, TILE_ROWS);

    if (whole && streams_input(product)) {
        tile->streams[0] = stream_over(product->ahead, product->ahead_count, all);
        tile->streams[1] =
            stream_over(product->input, TILE_ROWS * product->input_pitch / FACTORS, each);
        tile->lead = 2 * TILE_ROWS * product->input_pitch * (int64_t)sizeof(element);
        return;
    }
    int64_t half = product->ahead_count / 2;

    tile->lead = 0;
    tile->streams[0] = stream_over(product->ahead, half, all);
    tile->streams[1] = stream_over(product->ahead ? product->ahead + half : NULL, half, all);
}

/* A rectangle of the output, in tiles of `vectors` vectors. The joined tile leaves the rows that it
 * cannot fill; the result is the first of those. */
static int64_t run_tiles(struct tile *tile, const struct product *product, int64_t row, int64_t end,
                         int64_t first_column, int64_t columns, int64_t vectors)
{
    bool joined = vectors == TILE_VECTORS + 1;
    int64_t strip = ends_in_registers(product) ? columns : least(columns, STRIP);
    int64_t repeats = ends_in_registers(product) ? end : STRIP / round_up(strip, LANES);

    for (int64_t height; end - row >= (joined ? JOINED_ROWS : 1); row += tile->repeats * height) {
        int64_t left = end - row;
        int64_t alike = joined ? left / JOINED_ROWS : left / TILE_ROWS - (left % TILE_ROWS ? 3 : 0);

        height = joined ? JOINED_ROWS : next_height(left);
        tile->repeats = within(alike, 1, repeats);
        aim_at_rows(tile, product, 0, row, height);
        for (int64_t done = 0; done < columns; done += strip) {
            int64_t column = first_column + done;

            tile->weights = product->weights + column * panel_depth(product);
            start_from_bias(tile, product, column, vectors);
            complete(tile, product, row, height, column, least(strip, columns - done), vectors);
        }
    }
    return row;
}

static bool joins(int64_t rows, int64_t vectors)
{
    return HAS_JOINED_TILE && rows >= JOINED_ROWS && vectors > TILE_VECTORS &&
           vectors % TILE_VECTORS == 1;
}

/* Columns that paired tiles take. */
static int64_t paired_columns(int64_t rows, int64_t columns)
{
    return rows <= PAIRED_ROWS ? columns / (2 * PANEL) * 2 * PANEL : 0;
}

static void run_whole(struct tile *tile, const struct product *product)
{
    int64_t vectors = divide_up(product->columns, LANES);
    bool joined = joins(product->rows, vectors);
    int64_t paired = paired_columns(product->rows, product->columns);
    int64_t wide = least(product->columns, (vectors / TILE_VECTORS - joined) * PANEL);
    int64_t rest = product->columns - wide;

    if (paired) {
        run_tiles(tile, product, 0, product->rows, 0, paired, 2 * TILE_VECTORS);
    }
    for (int64_t row = 0, end; row < product->rows; row = end) {
        end = wide && rest && product->rows - row >= 2 * BAND ? row + BAND : product->rows;
        if (wide > paired) {
            run_tiles(tile, product, row, end, paired, wide - paired, TILE_VECTORS);
        }
        if (rest) {
            row = run_tiles(tile, product, row, end, wide, rest, divide_up(rest, LANES));
        }
        if (joined && row < end) {
            run_tiles(tile, product, row, end, wide, PANEL, TILE_VECTORS);
            run_tiles(tile, product, row, end, wide + PANEL, rest - PANEL, 1);
        }
    }
}

/* One panel and at most PIECE_ROWS rows, about `limit` rows of the panel at a time. */
static void run_pieces(struct tile *tile, const struct product *product, int64_t first_row,
                       int64_t rows, int64_t column, int64_t limit)
{
    _Alignas(LINE) float sums[PIECE_ROWS * PANEL];
    int64_t width = panel_width(product->columns, column);
    int64_t tap_rows = panel_rows(product->depth);
    int64_t piece = round_up(divide_up(tap_rows, divide_up(tap_rows, limit)), TILE_STEP) * FACTORS;

    for (int64_t done = 0, end; done < panel_depth(product); done = end) {
        int64_t tap = done / tap_rows;
        int64_t k = done % tap_rows * FACTORS;

        tile->taps = within(limit / tap_rows, 1, product->taps - tap);
        tile->depth = least(piece, product->depth - k);
        end = done + tile->taps * panel_rows(tile->depth);
        tile->shift = product->shift + k;
        tile->weights = product->weights + column * panel_depth(product) + done * width;
        for (int64_t row = 0, height; row < rows; row += height) {
            height = next_height(rows - row);
            aim_at_rows(tile, product, tap, first_row + row, height);
            start_from_bias(tile, product, column, width / LANES);
            if (done > 0) {
                tile->start = sums + row * PANEL;
                tile->start_pitch = PANEL;
            }
            if (end == panel_depth(product)) {
                complete(tile, product, first_row + row, height, column,
                         least(width, product->columns - column), width / LANES);
                continue;
            }
            tile->columns = width;
            aim_at_sums(tile, sums + row * PANEL, PANEL);
            tile_kernels[height - 1][width / LANES - 1](tile);
        }
    }
}

void product_run(const struct product *product)
{
    int64_t limit = most(64, (int64_t)(product->cache_bytes / 3 / sizeof(float[PANEL])));
    bool whole = panel_depth(product) <= limit || product->rows <= TILE_ROWS;
    struct tile tile; /* set piecemeal, since clearing it would take as long as a small product */

    tile.repeats = 1;
    tile.table_step = product->table ? 1 : 0;
    tile.shift_step = product->table ? 0 : product->input_pitch;
    tile.table_pitch = product->table_pitch;
    tile.shift = product->shift;
    tile.taps = product->taps;
    tile.depth = product->depth;
    tile.low = product->epilogue ? product->epilogue->activation.low : -INFINITY;
    tile.high = product->epilogue ? product->epilogue->activation.high : INFINITY;
    aim_streams(&tile, product, whole);
    if (whole) {
        run_whole(&tile, product);
        return;
    }
    int64_t parts = divide_up(product->rows, PIECE_ROWS);

    for (int64_t column = 0; column < product->columns; column += PANEL) {
        for (int64_t part = 0; part < parts; part++) {
            int64_t row = part_start(product->rows, parts, part);

            run_pieces(&tile, product, row, part_start(product->rows, parts, part + 1) - row,
                       column, limit / 2);
        }
    }
}

double product_cost(int64_t rows, int64_t taps, int64_t depth, int64_t columns)
{
    /* In multiply-adds of one vector. A tile of fewer than `busy` waits for their latency. */
    int64_t busy = BFLOAT16 ? 12 : 8;
    int64_t height = least(rows, TILE_ROWS);
    int64_t vectors = divide_up(columns, LANES);
    int64_t whole = vectors / TILE_VECTORS;
    int64_t rest = vectors % TILE_VECTORS;
    int64_t turn = joins(rows, vectors) ? height * vectors
                                        : whole * most(busy, height * TILE_VECTORS) +
                                              (rest ? most(busy, height * rest) : 0);
    double turns =
        (double)rows / (double)height * ((double)taps * ((double)panel_rows(depth) + 0.5) + 2);

    return turns * (double)turn * 2 * LANES / (PEAK_FLOPS * (LANES > 4 ? 0.93 : 0.5));
}

void panel_pack(float *to, const element *from, int64_t depth, int64_t depth_stride,
                int64_t columns, int64_t column_stride)
{
    int64_t width = round_up(columns, LANES);

    for (int64_t k = 0; k < depth; k += FACTORS, to += width, from += FACTORS * depth_stride) {
        bool paired = FACTORS > 1 && k + 1 < depth;

        for (int64_t i = 0; column_stride == 1 && i < columns; i += LANES) {
            vec row = vec_read(from + i);

            if (FACTORS > 1) {
                row = factors_join(row, paired ? vec_read(from + depth_stride + i) : vec_zero());
            }
            vec_store(to + i, columns - i < LANES ? vec_first(row, columns - i, vec_zero()) : row);
        }
        if (column_stride == 1) {
            continue;
        }
        vec_store(to + width - LANES, vec_zero());
        for (int64_t i = 0; i < columns; i++) {
            panel_set(to, width, 0, i, from[i * column_stride]);
            if (FACTORS > 1) {
                panel_set(to, width, 1, i, paired ? from[i * column_stride + depth_stride] : 0);
            }
        }
    }
}

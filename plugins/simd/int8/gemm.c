#include "plugins/simd/int8/gemm.h"

#define MOST_ROWS 192 /* of a block */
#define TILE_ROWS 6   /* of a whole panel */

/* One strip of columns, while the weights at `next` arrive. */
static void run_strip(const struct int8_gemm *gemm, int64_t column, const int8_t *next,
                      struct int8_block *block)
{
    const struct int8_level *level = gemm->target.level;
    _Alignas(OPD_ALIGNMENT) int32_t input_sums[MOST_ROWS * INT8_MOST_LANES];
    int64_t blocks = divide_up(gemm->rows, least(MOST_ROWS, INT8_BLOCK / block->pitch));
    bool exact = block->pitch == block->columns;
    struct int8_gemm_args args = {
        .offsets = gemm->offsets,
        .steps = gemm->steps,
        .shift = gemm->shift,
        .ahead = (uintptr_t)(next ? next : gemm->weights),
        .ahead_step = next ? least(OPD_ALIGNMENT,
                                   divide_up(level->panel * level->factors * TILE_ROWS, gemm->rows))
                           : 0,
    };

    for (int64_t row = 0; blocks > 0; row += block->rows, blocks--) {
        struct int8_target target = int8_target_at(&gemm->target, row, 1, column);

        block->rows = least(gemm->rows - row, divide_up(gemm->rows - row, blocks));
        args.rows = block->rows;
        args.inputs = gemm->inputs + row;
        args.input_sums = NULL;
        if (gemm->ones) {
            args.columns = 1;
            args.weights = gemm->ones;
            args.channels = NULL;
            args.sink.output = (struct int8_rows){input_sums, level->lanes, .floats = true};
            level->gemm(&args);
            args.input_sums = input_sums;
        }
        struct int8_sink sink = int8_sink_for(&target, block, gemm->input, exact, exact);

        args.sink = sink;
        args.channels = gemm->channels;
        for (int64_t done = 0; done < block->columns; done += level->panel) {
            args.columns = least(level->panel, block->columns - done);
            args.first_channel = column + done;
            args.weights = gemm->weights + args.first_channel * gemm->steps * level->factors;
            args.sink.output = int8_rows_at(sink.output, 0, done);
            level->gemm(&args);
        }
        int8_finish_sink(&target, block, &sink);
    }
}

void int8_gemm_run(const struct int8_gemm *gemm)
{
    const struct int8_level *level = gemm->target.level;
    struct int8_block block;

    for (int64_t column = 0; column < gemm->columns; column += INT8_STRIP) {
        int64_t end = column + INT8_STRIP;

        block.columns = least(INT8_STRIP, gemm->columns - column);
        block.pitch = round_up(block.columns, level->lanes);
        run_strip(gemm, column,
                  end < gemm->columns ? gemm->weights + end * gemm->steps * level->factors
                                      : gemm->ahead,
                  &block);
    }
}

double int8_gemm_cost(const struct int8_level *level, int64_t rows, int64_t steps, int64_t columns)
{
    return (double)rows * (double)int8_panels_bytes(level, steps + 1, columns) /
           (0.9 * level->products);
}

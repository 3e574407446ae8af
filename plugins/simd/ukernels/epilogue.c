#include "plugins/simd/ukernels/epilogue.h"

#include "plugins/simd/isa/index_math.h"

#define CHUNK 1024 /* elements that are widened at a time */

/* Stores the sums, plus the residual. */
static void add_residual(const struct epilogue_target *target, const float *sums, int64_t pitch,
                         int64_t rows, int64_t columns)
{
    for (int64_t row = 0; row < rows; row++, sums += pitch) {
        struct epilogue_target line = target_at(target, row, 0);

        for (int64_t i = 0; i < columns; i += LANES) {
            vec sum = vec_load(sums + i) + vec_read((const element *)line.residual + i);

            vec_store_as(line.narrow, line.output, i, sum, columns - i);
        }
    }
}

void epilogue_run(const struct epilogue *epilogue, const struct epilogue_target *target,
                  float *sums, int64_t pitch, int64_t rows, int64_t columns)
{
    if (target->residual && epilogue->residual_last) {
        activate_rows(&epilogue->activation, sums, pitch, sums, pitch, rows, columns);
        add_residual(target, sums, pitch, rows, columns);
        return;
    }
    if (target->residual) {
        struct epilogue_target in_place = {sums, pitch, target->residual, target->residual_pitch,
                                           false};

        add_residual(&in_place, sums, pitch, rows, columns);
    }
    if (!target_is_narrow(target)) {
        activate_rows(&epilogue->activation, target->output, target->pitch, sums, pitch, rows,
                      columns);
        return;
    }
    activate_rows(&epilogue->activation, sums, pitch, sums, pitch, rows, columns);
    for (int64_t row = 0; row < rows; row++) {
        elements_round(target_at(target, row, 0).output, sums + row * pitch, columns);
    }
}

void epilogue_run_in_place(const struct epilogue *epilogue, const struct epilogue_target *target,
                           int64_t rows, int64_t columns)
{
    if (!target_is_narrow(target)) {
        epilogue_run(epilogue, target, target->output, target->pitch, rows, columns);
        return;
    }
    _Alignas(OPD_ALIGNMENT) float sums[CHUNK];

    for (int64_t column = 0; column < columns; column += CHUNK) {
        int64_t width = least(CHUNK, columns - column);
        int64_t pitch = round_up(width, LANES);

        for (int64_t row = 0, height; row < rows; row += height) {
            struct epilogue_target part = target_at(target, row, column);

            height = least(CHUNK / pitch, rows - row);
            for (int64_t i = 0; i < height; i++) {
                elements_widen(sums + i * pitch, target_at(&part, i, 0).output, width);
            }
            epilogue_run(epilogue, &part, sums, pitch, height, width);
        }
    }
}

double epilogue_cost(const struct epilogue *epilogue)
{
    return activation_cost(&epilogue->activation) +
           (epilogue->has_residual ? 1 / PEAK_BYTES / FACTORS : 0);
}

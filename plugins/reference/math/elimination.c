/* Det, and ONNX Runtime's Inverse, by Gauss-Jordan elimination with partial pivoting. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

static uint32_t matrix_axes(int rank)
{
    return OPD_BIT(rank - 2) | OPD_BIT(rank - 1);
}

static opd_status infer_square(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *input = node->inputs[0];

    TRY(check_dtype(node, 0, OPD_FLOAT_DTYPES, error));
    TRY(check_rank(node, 0, 2, OPD_MAX_RANK, error));
    if (input->shape[input->rank - 2] != input->shape[input->rank - 1]) {
        return INVALID(error, "input 0 has shape %s; expected square matrices", SHAPE_OF(input));
    }
    value_set(outputs[0], input->dtype, input->rank - (node_is(node, "Det") ? 2 : 0), input->shape);
    return OPD_OK;
}

static bool batch_square(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    (void)samples;
    return batch_along(node, matrix_axes(node->inputs[0]->rank), inputs, outputs);
}

/* Moves the row with the largest element in this column up, or one with NaN, and returns the sign
 * that the determinant gains. */
static double swap_pivot(double *matrix, int64_t size, int64_t width, int64_t column)
{
    double *row = matrix + column * width;
    double *best = row;

    for (double *other = row; other < matrix + size * width; other += width) {
        best = fabs(other[column]) > fabs(best[column]) || isnan(other[column]) ? other : best;
    }
    for (int64_t i = column; i < width; i++) {
        double element = row[i];

        row[i] = best[i];
        best[i] = element;
    }
    return best == row ? 1 : -1;
}

/* Turns the left square into the identity, and returns its determinant. */
static double eliminate(const opd_host *host, double *matrix, int64_t size, int64_t width)
{
    double determinant = 1;

    for (int64_t column = 0; column < size && (size < 64 || host->checkpoint(host)); column++) {
        double *row = matrix + column * width;

        determinant *= swap_pivot(matrix, size, width, column);
        determinant *= row[column];
        if (row[column] == 0 && width == size) {
            continue;
        }
        for (int64_t i = column + 1; i < width; i++) {
            row[i] /= row[column];
        }
        for (double *other = matrix; other < matrix + size * width; other += width) {
            for (int64_t i = column + 1; other != row && i < width; i++) {
                other[i] -= other[column] * row[i];
            }
        }
    }
    return determinant;
}

static void solve_part(void *context, const opd_tensor *parts, const int64_t *index, size_t thread)
{
    const opd_call *call = context;
    bool inverts = !node_is(call->node, "Det");
    int64_t size = parts[1].shape[parts[1].rank - 1];
    int64_t width = inverts ? 2 * size : size;
    double *matrix = (double *)call->workspace + (int64_t)thread * 2 * size * size;
    opd_tensor square = tensor_contiguous(matrix, OPD_FLOAT64, parts[1].rank, parts[1].shape);

    (void)index;
    square.strides[square.rank - 2] = width;
    for (int64_t i = 0; inverts && i < size * width; i++) {
        matrix[i] = i % width == size + i / width;
    }
    tensor_copy(NULL, &square, &parts[1]);
    double determinant = eliminate(call->host, matrix, size, width);

    if (inverts) {
        square.data = matrix + size;
        tensor_copy(NULL, parts, &square);
    } else {
        tensor_set(parts, 0, determinant);
    }
}

static opd_status bind_square(opd_call *call, opd_error *error)
{
    double size = (double)call->inputs[0]->shape[call->inputs[0]->rank - 1];

    return reserve_doubles(call, 2 * size * size * call->host->threads, error);
}

static opd_status run_square(const opd_call *call, opd_error *error)
{
    const opd_tensor *input = call->inputs[0];
    opd_tensor output = *call->outputs[0];

    (void)error;
    while (output.rank < input->rank) {
        output.shape[output.rank++] = 1;
    }
    for_each_part(call->host, (const opd_tensor *[]){&output, input}, 2, matrix_axes(input->rank),
                  solve_part, (void *)call);
    return OPD_OK;
}

#define SQUARE ARITY(1, 1, 1, 1), SENSITIVE, .infer = infer_square, .batch = batch_square
#define SOLVER THREADED, .supports = supports_any, .bind = bind_square, .run = run_square

static const opd_operator operators[] = {
    {OPERATOR("Det", 11, 0), SQUARE},
    {OPERATOR("Inverse", 1, 0), .domain = "com.microsoft", SQUARE},
};

static const opd_kernel kernels[] = {
    {KERNEL("Det", strided_floats), SOLVER},
    {KERNEL("Inverse", strided_floats), .domain = "com.microsoft", SOLVER},
};

const opd_table elimination_table = TABLE(operators, kernels);

/* Products of two activations, by MatMul or Einsum. Every operand may be any view, so the
 * transposes around them cost nothing: a thread packs the block of the right matrix that it is
 * about to use.
 */
#include "plugins/simd/gemm/matmul.h"

#include "plugins/common/einsum.h"
#include "plugins/simd/core/partition.h"
#include "plugins/simd/gemm/gemm.h"

/* Reads an Einsum as a MatMul of views. Before bind, operands are taken to be contiguous. */
static bool read_einsum(struct matmul *matmul, const opd_call *call, bool bound)
{
    opd_tensor views[OPERAND_COUNT];
    opd_value values[OPERAND_COUNT];

    if (call->node->input_count != 2) {
        return false;
    }
    for (int i = 0; i < OPERAND_COUNT; i++) {
        const opd_value *value = i == RESULT ? call->node->outputs[0] : call->node->inputs[i];
        int64_t stride = 1;

        views[i] = (opd_tensor){.rank = value->rank};
        for (int axis = value->rank; axis-- > 0; stride *= value->shape[axis]) {
            views[i].shape[axis] = value->shape[axis];
            views[i].strides[axis] = stride;
        }
        if (bound) {
            views[i] = i == RESULT ? *call->outputs[0] : *call->inputs[i];
        }
    }
    if (!einsum_as_product(call->node, views, call->signature->inputs[0].density == OPD_STRIDED)) {
        return false;
    }
    for (int i = 0; i < OPERAND_COUNT; i++) {
        values[i] = (opd_value){.rank = views[i].rank};
        memcpy(values[i].shape, views[i].shape, sizeof views[i].shape);
    }
    const opd_value *operands[] = {&values[LEFT], &values[RIGHT], &values[RESULT]};

    matmul_read(matmul, &(opd_call){
                            .node = &(opd_node){.inputs = operands, .outputs = operands + RESULT},
                            .inputs = (const opd_tensor *[]){&views[LEFT], &views[RIGHT]},
                            .outputs = (opd_tensor *[]){&views[RESULT]},
                        });
    return true;
}

static double cost_of(const struct matmul *matmul)
{
    double right = (double)(panel_rows(matmul->depth) * matmul->columns);
    double others = (double)(matmul->rows * (matmul->depth + matmul->columns));
    double arithmetic = gemm_cost(matmul->rows, 1, matmul->depth, matmul->columns);

    return (double)matmul->batches *
           (overlapped(arithmetic, others / 2 / FACTORS) + right / 3 + 30);
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct matmul matmul;

    if (!node_is(call->node, "Einsum")) {
        matmul_read_shapes(&matmul, call->node);
    } else if (!read_einsum(&matmul, call, false)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the equation is no product of two matrices");
    }
    if (matmul.depth == 0 || value_count(call->node->outputs[0]) == 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the inputs or the output are empty");
    }
    estimate->cost = cost_of(&matmul);
    estimate->flops = 2.0 * (double)value_count(call->node->outputs[0]) * (double)matmul.depth;
    return OPD_OK;
}

/* Computes the transposed product instead, whose rows are then those that lie together. */
static void transpose(struct matmul *matmul)
{
    const struct matmul old = *matmul;

    matmul->transposed = true;
    matmul->rows = old.columns;
    matmul->columns = old.rows;
    for (int i = 0; i < OPERAND_COUNT; i++) {
        const struct matmul_matrix *matrix = &old.matrices[i == RESULT ? i : !i];

        matmul->matrices[i] = *matrix;
        matmul->matrices[i].row_stride = matrix->column_stride;
        matmul->matrices[i].column_stride = matrix->row_stride;
    }
}

static opd_status bind(opd_call *call, opd_error *error)
{
    struct matmul matmul;
    int64_t cache_floats = (int64_t)(call->host->cache_bytes[1] / sizeof(float));

    if (!node_is(call->node, "Einsum")) {
        matmul_read(&matmul, call);
    } else if (!read_einsum(&matmul, call, true)) {
        return OPD_FAIL(error, OPD_INTERNAL, "the strides do not allow the product");
    }
    if (matmul.matrices[RESULT].column_stride != 1 && matmul.matrices[RESULT].row_stride == 1 &&
        matmul.rows >= LANES) {
        transpose(&matmul);
    }
    matmul.threads = partition_threads(call->host, cost_of(&matmul));

    int64_t panels = divide_up(matmul.columns, PANEL);
    int64_t blocks = divide_up(
        panels, within(cache_floats / 3 / PANEL / panel_rows(matmul.depth), 1, 1024 / PANEL));

    blocks = within(divide_up(matmul.threads, matmul.batches), blocks, panels);
    matmul.column_step = divide_up(panels, blocks) * PANEL;
    matmul.row_step = round_up(divide_up(matmul.rows, divide_up(matmul.rows, 96)), TILE_ROWS);

    int64_t sizes[OPERAND_COUNT] = {
        [LEFT] = matmul.matrices[LEFT].column_stride == 1
                     ? 0
                     : matmul.row_step * panel_rows(matmul.depth),
        [RIGHT] = panel_rows(matmul.depth) * matmul.column_step,
        [RESULT] =
            matmul.matrices[RESULT].column_stride == 1 ? 0 : matmul.row_step * matmul.column_step,
    };

    for (int i = 0; i < OPERAND_COUNT; i++) {
        matmul.offsets[i] = matmul.thread_size;
        matmul.thread_size += round_up(sizes[i], OPD_ALIGNMENT / sizeof(float));
    }
    call->workspace_bytes = matmul.threads * matmul.thread_size * sizeof(float);
    return binding_new(call, &matmul, sizeof matmul, error);
}

static void copy_matrix(bool narrow, void *to, const struct matmul_matrix *to_matrix,
                        const void *from, const struct matmul_matrix *from_matrix, int64_t rows,
                        int64_t columns)
{
    for (int64_t column = 0; column < columns; column++) {
        for (int64_t row = 0; row < rows; row++) {
            int64_t there = row * to_matrix->row_stride + column * to_matrix->column_stride;
            int64_t here = row * from_matrix->row_stride + column * from_matrix->column_stride;

            if (BFLOAT16 && narrow) {
                ((element *)to)[there] = ((const element *)from)[here];
            } else {
                ((float *)to)[there] = ((const float *)from)[here];
            }
        }
    }
}

static void pack_right(const struct matmul *matmul, float *to, const element *from, int64_t columns)
{
    const struct matmul_matrix *right = &matmul->matrices[RIGHT];

    for (int64_t column = 0; column < columns; column += PANEL) {
        panel_pack(to + column * panel_rows(matmul->depth), from + column * right->column_stride,
                   matmul->depth, right->row_stride, least(PANEL, columns - column),
                   right->column_stride);
    }
}

static void run_partition(const void *context, struct partition *partition)
{
    const opd_call *call = context;
    const struct matmul *matmul = call->binding;
    const struct matmul_matrix *left = &matmul->matrices[LEFT];
    const struct matmul_matrix *result = &matmul->matrices[RESULT];
    const struct matmul_matrix left_copy = {.row_stride = matmul->depth, .column_stride = 1};
    const struct matmul_matrix result_copy = {.row_stride = matmul->column_step,
                                              .column_stride = 1};
    float *workspace = (float *)call->workspace + partition->thread * matmul->thread_size;
    int64_t row_blocks = divide_up(matmul->rows, matmul->row_step);
    int64_t column_blocks = divide_up(matmul->columns, matmul->column_step);
    const element *packed = NULL;
    int64_t packed_column = 0;

    for (int64_t item; partition_take(partition, &item);) {
        int64_t row = item % row_blocks * matmul->row_step;
        int64_t column = item / row_blocks % column_blocks * matmul->column_step;
        int64_t batch = item / row_blocks / column_blocks;
        const element *right =
            matmul_locate(matmul, RIGHT, call->inputs[!matmul->transposed], batch, 0, column);
        void *output = matmul_locate(matmul, RESULT, call->outputs[0], batch, row, column);
        struct gemm gemm = {
            .rows = least(matmul->row_step, matmul->rows - row),
            .taps = 1,
            .depth = matmul->depth,
            .columns = least(matmul->column_step, matmul->columns - column),
            .input = matmul_locate(matmul, LEFT, call->inputs[matmul->transposed], batch, row, 0),
            .input_pitch = left->row_stride,
            .weights = workspace + matmul->offsets[RIGHT],
            .target = {.output = output,
                       .pitch = result->row_stride,
                       .narrow = is_narrow(call->outputs[0])},
            .cache_bytes = call->host->cache_bytes[1],
        };

        if (right != packed || column != packed_column) {
            pack_right(matmul, workspace + matmul->offsets[RIGHT], right, gemm.columns);
            packed = right;
            packed_column = column;
        }
        if (left->column_stride != 1) {
            copy_matrix(BFLOAT16, workspace + matmul->offsets[LEFT], &left_copy, gemm.input, left,
                        gemm.rows, gemm.depth);
            gemm.input = workspace + matmul->offsets[LEFT];
            gemm.input_pitch = left_copy.row_stride;
        }
        if (result->column_stride != 1) {
            gemm.target.output = workspace + matmul->offsets[RESULT];
            gemm.target.pitch = result_copy.row_stride;
        }
        gemm_run(&gemm);
        if (result->column_stride != 1) {
            copy_matrix(gemm.target.narrow, output, result, gemm.target.output, &result_copy,
                        gemm.rows, gemm.columns);
        }
    }
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct matmul *matmul = call->binding;

    (void)error;
    partition_run(call->host, matmul->threads, matmul_items(matmul), run_partition, call);
    return OPD_OK;
}

static const opd_signature signatures[] = {
    {INPUTS(ELEMENTS(.density = OPD_STRIDED)), OUTPUTS(EITHER(.density = OPD_STRIDED))},
};

/* Several summed labels make one axis only where they are known to lie together. */
static const opd_signature einsum_signatures[] = {
    {INPUTS(ELEMENTS(.density = OPD_STRIDED)), OUTPUTS(EITHER(.density = OPD_STRIDED))},
    {INPUTS(DENSE), OUTPUTS(EITHER(.density = OPD_STRIDED))},
};

/* clang-format off */
#define PRODUCT(name_of_op, array) \
    {PACKING_KERNEL, .name = WITH_DTYPE("batched"), .op = (name_of_op), \
     .flags = OPD_KERNEL_THREADED, SIGNATURES(array), .supports = supports, .bind = bind, .run = run}
/* clang-format on */

static const opd_kernel kernels[] = {
    PRODUCT("MatMul", signatures),
    PRODUCT("Einsum", einsum_signatures),
};

DEFINE_TABLE(matmul, kernels);

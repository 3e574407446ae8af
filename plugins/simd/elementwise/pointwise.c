#include "plugins/simd/elementwise/pointwise.h"

#include "plugins/simd/core/loops.h"

#define TILE 1024             /* floats in a buffer, or half as many elements of any dtype */
#define UNBUFFERED_TILE 4096  /* where no operand needs one */
#define SHORT_ROW (4 * LANES) /* up to which a partial vector in each row is a real loss */
#define STRIDED_COST 1.05     /* so that a tie goes to the signature that promises more */

/* Tensor 0 of the loops is the output. */
struct binding {
    struct parallel_for work;
    struct pointwise pointwise;
    struct loops loops;
    opd_dtype dtypes[LOOPS_TENSORS];
    bool buffered[LOOPS_TENSORS];
    bool flat; /* a tile's rows are joined into one */
    int64_t columns;
    int64_t rows;
    int64_t column_tiles;
    int64_t row_tiles;
};

struct buffer {
    _Alignas(OPD_ALIGNMENT) float floats[TILE + LANES];
    const char *source; /* of the rows that it still holds */
    int64_t rows;
    int64_t columns;
};

FORMULA(identity, 1, a)

opd_status pointwise_estimate(const opd_call *call, const struct activation *activation,
                              double instructions, opd_estimate *estimate)
{
    double count = (double)value_count(region_output(call->region));

    memory_bound_estimate(
        call, count * (instructions + activation_cost(activation) * PEAK_FLOPS / 2), estimate);
    estimate->flops = count * (double)call->region->node_count;
    estimate->cost *= call->signature->outputs[0].density == OPD_STRIDED ? STRIDED_COST : 1;
    return OPD_OK;
}

static void widen_line(float *to, const element *from, int64_t step, int64_t count)
{
    if (step == 1) {
        elements_widen(to, from, count);
        return;
    }
    for (int64_t i = 0; i < count; i += step == 0 ? LANES : 1) {
        vec_store(to + i, vec_splat(vec_read(from + i * step)[0]));
    }
}

INLINE void copy_line_of(int64_t size, char *to, int64_t to_step, const char *from,
                         int64_t from_step, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        memcpy(to + i * to_step * size, from + i * from_step * size, (size_t)size);
    }
}

/* Of elements of 1, 4 or 8 bytes. */
static void copy_line(int64_t size, void *to, int64_t to_step, const void *from, int64_t from_step,
                      int64_t count)
{
    if (size == 4) {
        copy_line_of(4, to, to_step, from, from_step, count);
    } else if (size == 8) {
        copy_line_of(8, to, to_step, from, from_step, count);
    } else {
        copy_line_of(1, to, to_step, from, from_step, count);
    }
}

static void fill_buffer(const struct binding *binding, int tensor,
                        const struct pointwise_tile *tile, const char *from, struct buffer *buffer)
{
    opd_dtype dtype = binding->dtypes[tensor];
    int64_t size = (int64_t)opd_dtype_size(dtype);
    int64_t step = binding->loops.of[0].strides[tensor];
    int64_t pitch = binding->loops.of[1].strides[tensor];
    float *to = buffer->floats;

    if (buffer->source == from && buffer->rows >= tile->rows && buffer->columns == tile->columns) {
        return;
    }
    buffer->source = from;
    buffer->rows = tile->rows;
    buffer->columns = tile->columns;
    for (int64_t row = 0; row < tile->rows; row++, to += tile->columns) {
        const char *line = from + row * pitch * size;

        if (dtype == OPD_FLOAT32 || binding->pointwise.typed) {
            copy_line(size, (char *)buffer->floats + row * tile->columns * size, 1, line, step,
                      tile->columns);
            continue;
        }
        if (BFLOAT16 && dtype == OPD_BFLOAT16) {
            widen_line(to, (const element *)line, step, tile->columns);
            continue;
        }
        int64_t run = step == 1 ? tile->columns : 1;
        for (int64_t i = 0; i < tile->columns; i += run) {
            cast_widen(dtype, to + i, line + i * step * size, run);
        }
    }
}

static void drain_buffer(const struct binding *binding, int64_t rows, int64_t columns,
                         const float *from, char *to)
{
    opd_dtype dtype = binding->dtypes[0];
    int64_t size = (int64_t)opd_dtype_size(dtype);
    int64_t step = binding->loops.of[0].strides[0];
    int64_t run = step == 1 ? columns : 1;

    for (int64_t row = 0; row < rows; row++) {
        char *line = to + row * binding->loops.of[1].strides[0] * size;

        if (dtype == OPD_FLOAT32 || binding->pointwise.typed) {
            copy_line(size, line, step, (const char *)from + row * columns * size, 1, columns);
            continue;
        }
        for (int64_t i = 0; i < columns; i += run) {
            if (BFLOAT16 && dtype == OPD_BFLOAT16) {
                elements_round((element *)line + i * step, from + row * columns + i, run);
            } else {
                cast_narrow(dtype, line + i * step * size, from + row * columns + i, run);
            }
        }
    }
}

static void compute(const struct pointwise *pointwise, const struct pointwise_tile *tile)
{
    const struct activation *activation = &pointwise->activation;

    if (!pointwise->apply) {
        activate_rows(activation, tile->output, tile->output_pitch, tile->inputs[0],
                      tile->pitches[0], tile->rows, tile->columns);
        return;
    }
    pointwise->apply(tile);
    if (activation->kind > ACTIVATION_CLAMP) {
        activate_rows(activation, tile->output, tile->output_pitch, tile->output,
                      tile->output_pitch, tile->rows, tile->columns);
    }
}

static void run_tile(const struct binding *binding, struct pointwise_tile *tile,
                     char *const starts[LOOPS_TENSORS], struct buffer buffers[LOOPS_TENSORS])
{
    const struct loop *across = &binding->loops.of[0];
    const struct loop *down = &binding->loops.of[1];
    int64_t rows = tile->rows;
    int64_t columns = tile->columns;

    for (int i = 0; i < binding->pointwise.input_count; i++) {
        bool buffered = binding->buffered[i + 1];

        if (buffered) {
            fill_buffer(binding, i + 1, tile, starts[i + 1], &buffers[i + 1]);
        }
        tile->inputs[i] = buffered ? (void *)buffers[i + 1].floats : starts[i + 1];
        tile->pitches[i] = buffered ? columns : down->strides[i + 1];
        tile->splats[i] = !buffered && across->strides[i + 1] == 0;
    }
    tile->output = binding->buffered[0] ? (void *)buffers[0].floats : starts[0];
    tile->output_pitch = binding->buffered[0] ? columns : down->strides[0];
    if (binding->flat) {
        tile->columns *= rows;
        tile->rows = 1;
    }
    compute(&binding->pointwise, tile);
    if (binding->buffered[0]) {
        drain_buffer(binding, rows, columns, buffers[0].floats, starts[0]);
    }
}

static char *tensor_data(const opd_call *call, const struct pointwise *pointwise, int tensor)
{
    if (tensor > 1 && pointwise->packed_channels) {
        return (char *)((float *)call->packing + (tensor - 2) * call->inputs[0]->shape[1]);
    }
    return tensor == 0 ? call->outputs[0]->data : call->inputs[tensor - 1]->data;
}

static void run_tiles(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct binding *binding = call->binding;
    const struct pointwise *pointwise = &binding->pointwise;
    const struct loop *across = &binding->loops.of[0];
    const struct loop *down = &binding->loops.of[1];
    struct buffer buffers[LOOPS_TENSORS];
    char *starts[LOOPS_TENSORS] = {0};
    struct pointwise_tile tile = {.alpha = pointwise->alpha,
                                  .beta = pointwise->beta,
                                  .low = pointwise->activation.low,
                                  .high = pointwise->activation.high};

    (void)thread;
    for (int tensor = 0; tensor < LOOPS_TENSORS; tensor++) {
        buffers[tensor].source = NULL;
        buffers[tensor].rows = buffers[tensor].columns = 0;
        tile.narrow[tensor] = binding->dtypes[tensor] == OPD_BFLOAT16 && !binding->buffered[tensor];
    }
    for (int64_t item = first; item < end; item++) {
        int64_t column = item % binding->column_tiles * binding->columns;
        int64_t band = item / binding->column_tiles;
        int64_t row = band % binding->row_tiles * binding->rows;
        int64_t offsets[LOOPS_TENSORS];

        loops_locate(&binding->loops, 2, band / binding->row_tiles, offsets);
        for (int tensor = 0; tensor <= pointwise->input_count; tensor++) {
            int64_t offset =
                offsets[tensor] + row * down->strides[tensor] + column * across->strides[tensor];

            starts[tensor] = tensor_data(call, pointwise, tensor) +
                             offset * (int64_t)opd_dtype_size(binding->dtypes[tensor]);
        }
        tile.rows = least(binding->rows, down->size - row);
        tile.columns = least(binding->columns, across->size - column);
        run_tile(binding, &tile, starts, buffers);
    }
}

static void find_loops(struct binding *binding, const opd_call *call)
{
    const struct pointwise *pointwise = &binding->pointwise;
    const opd_tensor *output = call->outputs[0];

    binding->dtypes[0] = output->dtype;
    for (int i = 0; i < pointwise->input_count; i++) {
        binding->dtypes[i + 1] =
            i > 0 && pointwise->packed_channels ? OPD_FLOAT32 : call->inputs[i]->dtype;
    }
    for (int axis = 0; axis < output->rank; axis++) {
        struct loop loop = {output->shape[axis], {output->strides[axis]}};

        for (int i = 0; i < pointwise->input_count; i++) {
            loop.strides[i + 1] = i > 0 && pointwise->packed_channels
                                      ? axis == 1
                                      : broadcast_stride(call->inputs[i], output, axis);
        }
        loops_add(&binding->loops, loop);
    }
    loops_finish(&binding->loops);
}

/* With few channels, a per-channel operand is repeated in a buffer that lasts for many tiles, and
 * the other operands are then one long row. */
static bool pays_to_flatten(const struct binding *binding)
{
    const struct loop *across = &binding->loops.of[0];
    const struct loop *down = &binding->loops.of[1];
    bool pays = across->size <= SHORT_ROW && across->size % LANES != 0 && down->size >= LANES &&
                across->size * down->size >= 4 * TILE;

    for (int tensor = 0; tensor <= binding->pointwise.input_count; tensor++) {
        bool dense = across->strides[tensor] == 1 && down->strides[tensor] == across->size;

        pays &= dense || (tensor > 0 && down->strides[tensor] == 0);
    }
    return pays;
}

/* Formulas read and write elements, but activations other than a clamp need floats. */
static bool takes_as_it_is(const struct binding *binding, int tensor)
{
    const struct pointwise *pointwise = &binding->pointwise;
    opd_dtype dtype = binding->dtypes[tensor];
    bool by_formula =
        pointwise->apply && (tensor > 0 || pointwise->activation.kind <= ACTIVATION_CLAMP);

    return dtype == OPD_FLOAT32 || pointwise->typed ||
           (by_formula && dtype == OPD_BFLOAT16 && BFLOAT16);
}

opd_status pointwise_bind(opd_call *call, const struct pointwise *pointwise, opd_error *error)
{
    struct binding binding = {.pointwise = *pointwise};
    const struct loop *across = &binding.loops.of[0];
    const struct loop *down = &binding.loops.of[1];
    int64_t floats = UNBUFFERED_TILE;

    find_loops(&binding, call);
    binding.flat = pays_to_flatten(&binding);
    if (BFLOAT16 && !pointwise->apply && pointwise->activation.kind <= ACTIVATION_CLAMP &&
        (is_narrow(call->inputs[0]) || is_narrow(call->outputs[0]))) {
        binding.pointwise.apply = identity;
    }
    for (int tensor = 0; tensor <= pointwise->input_count; tensor++) {
        int64_t step = across->strides[tensor];
        bool splat = step == 0 && tensor > 0 && pointwise->apply && !pointwise->typed;

        binding.buffered[tensor] = !takes_as_it_is(&binding, tensor) || (step != 1 && !splat) ||
                                   (binding.flat && down->strides[tensor] == 0);
        floats = binding.buffered[tensor] ? TILE >> pointwise->typed : floats;
    }
    binding.columns = within(across->size, 1, floats);
    binding.rows = within(floats / binding.columns, 1, down->size);
    if (binding.flat && !pointwise->typed) {
        binding.rows = most(binding.rows / LANES, 1) * LANES;
    }
    binding.column_tiles = divide_up(across->size, binding.columns);
    binding.row_tiles = divide_up(down->size, binding.rows);
    binding.work = parallel_for_new(
        call, binding.column_tiles * binding.row_tiles * loops_iterations(&binding.loops, 2),
        run_tiles);
    return binding_new(call, &binding, sizeof binding, error);
}

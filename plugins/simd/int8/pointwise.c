/* Broadcasting arithmetic on quantised tensors, and the lone roundings and tables between layers.
 * An item is a block. An operand whose elements are no rows passes through a buffer. */
#include "plugins/common/arguments.h"
#include "plugins/simd/core/loops.h"
#include "plugins/simd/core/parallel_for.h"
#include "plugins/simd/int8/epilogue.h"

#define TENSORS 3         /* the output, and then the inputs */
#define BUFFER 2048       /* elements */
#define STRIDED_COST 1.05 /* so that a tie goes to the signature that promises more */

struct binding {
    struct parallel_for work;
    struct quantized quantized;
    enum int8_operation operation;
    bool rounded; /* the region starts with the table */
    struct loops loops;
    bool buffered[TENSORS];
    bool flat; /* a block's rows are joined into one */
    int64_t rows;
    int64_t columns;
    int64_t row_blocks;
    int64_t column_blocks;
};

struct buffer {
    _Alignas(OPD_ALIGNMENT) float floats[BUFFER + INT8_MOST_LANES];
    const void *source; /* of the rows that it still holds */
    int64_t rows;
};

static void claim_binary(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    (void)kernel;
    if (legacy_broadcast_shift(node) == 0 &&
        (is_dequantized(node->inputs[0]) || is_dequantized(node->inputs[1]) ||
         node_is(value_sole_consumer(node->outputs[0]), "QuantizeLinear"))) {
        quantized_offer(offer, node, 0, INT8_STAGES);
    }
}

/* Reads up to `limit` nodes of [QuantizeLinear] [Lookup] [DequantizeLinear] from `node` on, as one
 * stage, and returns how many there are. */
static size_t read_rounding(struct quantized *quantized, const opd_node *node,
                            const opd_node **nodes, size_t limit)
{
    struct quantized_stage *stage = quantized->stages;
    size_t count = 0;

    *quantized = (struct quantized){.stage_count = 1};
    *stage = (struct quantized_stage){.activation = activation_none(), .rounds = true};
    if (node_is(node, "QuantizeLinear") && quantization_read(&stage->rounded, node)) {
        nodes[count++] = node;
        node = value_sole_consumer(node->outputs[0]);
    }
    if (count < limit && lookup_table(node)) {
        stage->has_table = true;
        memcpy(stage->table, lookup_table(node), sizeof stage->table);
        nodes[count++] = node;
        node = value_sole_consumer(node->outputs[0]);
    }
    if (count < limit && quantization_read(&stage->result, node)) {
        quantized->float_output = true;
        nodes[count++] = node;
    }
    return count;
}

static void claim_rounding(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    struct quantized quantized;
    const opd_node *nodes[3];
    opd_region region = {
        .size = sizeof region, .nodes = nodes, .inputs = node->inputs, .input_count = 1};
    size_t count = read_rounding(&quantized, node, nodes, COUNT_OF(nodes));

    (void)kernel;
    while (region.node_count++ < count) {
        offer->take(offer, &region);
    }
}

static void read_region(struct binding *binding, const opd_call *call)
{
    const opd_node *nodes[3];

    *binding = (struct binding){.operation = *(const enum int8_operation *)call->kernel->data};
    if (binding->operation != INT8_COPY) {
        (void)quantized_read(&binding->quantized, call->region, NULL);
        return;
    }
    read_rounding(&binding->quantized, call->node, nodes, call->region->node_count);
    binding->rounded = !node_is(call->node, "QuantizeLinear");
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const struct int8_level *level = int8_level(call->host);
    const opd_value *output = region_output(call->region);
    struct binding binding;

    (void)error;
    read_region(&binding, call);
    double each = int8_epilogue_cost(level, &binding.quantized) +
                  int8_vector_cost(level, 1,
                                   binding.operation != INT8_COPY ? 5
                                   : binding.rounded              ? -5
                                                                  : 2);

    int8_memory_bound_estimate(call, each * (double)value_count(output), estimate);
    estimate->cost *= call->signature->outputs[0].density == OPD_STRIDED ? STRIDED_COST : 1;
    return OPD_OK;
}

static const opd_tensor *tensor_at(const opd_call *call, int tensor)
{
    return tensor == 0 ? call->outputs[0] : call_input(call, tensor - 1);
}

static void run_block(const opd_call *call, struct int8_target *target, struct int8_block *block,
                      struct buffer buffers[TENSORS], int64_t item)
{
    const struct binding *binding = call->binding;
    const struct loop *across = &binding->loops.of[0];
    const struct loop *down = &binding->loops.of[1];
    int64_t column = item % binding->column_blocks * binding->columns;
    int64_t band = item / binding->column_blocks;
    int64_t row = band % binding->row_blocks * binding->rows;
    int64_t rows = least(binding->rows, down->size - row);
    int64_t columns = least(binding->columns, across->size - column);
    int64_t offsets[LOOPS_TENSORS];
    struct int8_rows views[TENSORS] = {{0}};
    void *output = NULL;

    loops_locate(&binding->loops, 2, band / binding->row_blocks, offsets);
    for (int i = 0; i < TENSORS && tensor_at(call, i); i++) {
        struct int8_rows *view = &views[i];
        struct buffer *buffer = &buffers[i];

        *view = int8_rows_at(
            int8_rows_of(tensor_at(call, i), down->strides[i],
                         i == 2 ? binding->quantized.second : binding->quantized.input),
            row, offsets[i] + column * across->strides[i]);
        if (!binding->buffered[i]) {
            continue;
        }
        if (i == 0) {
            output = view->data;
        } else if (!binding->flat || buffer->source != view->data || buffer->rows < rows) {
            int8_copy_matrix(view->floats, buffer->floats, (int64_t[]){columns, 1}, view->data,
                             (int64_t[]){view->pitch, across->strides[i]}, rows, columns);
            buffer->source = view->data;
            buffer->rows = rows;
        }
        view->data = buffer->floats;
        view->pitch = columns;
    }
    block->rows = rows;
    block->columns = block->pitch = columns;
    target->output = views[0];
    int8_finish(target, block,
                (struct int8_pointwise_args){binding->operation, .operands = {views[1], views[2]}},
                binding->rounded);
    if (output) {
        int8_copy_matrix(views[0].floats, output, (int64_t[]){down->strides[0], across->strides[0]},
                         views[0].data, (int64_t[]){columns, 1}, rows, columns);
    }
}

static void run_blocks(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct binding *binding = call->binding;
    struct int8_target target = int8_target_new(call, &binding->quantized, NULL, NULL);
    struct int8_block block;
    struct buffer buffers[TENSORS];

    (void)thread;
    for (int i = 0; i < TENSORS; i++) {
        buffers[i].source = NULL;
        buffers[i].rows = 0;
    }
    for (int64_t item = first; item < end; item++) {
        run_block(call, &target, &block, buffers, item);
    }
}

/* With few channels, a per-channel operand is repeated in a buffer that lasts for many blocks, and
 * the other operands are then one long row. */
static bool pays_to_flatten(const struct loops *loops, const opd_call *call)
{
    const struct loop *across = &loops->of[0];
    const struct loop *down = &loops->of[1];
    bool pays = across->size < 4 * OPD_PADDING && across->size % OPD_PADDING != 0 &&
                across->size * down->size >= 64 * BUFFER;

    for (int i = 0; i < TENSORS && tensor_at(call, i); i++) {
        pays &= (across->strides[i] == 1 && down->strides[i] == across->size) ||
                (i > 0 && down->strides[i] == 0);
    }
    return pays;
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_tensor *output = call->outputs[0];
    struct binding binding;
    const struct loop *across = &binding.loops.of[0];
    const struct loop *down = &binding.loops.of[1];
    int64_t elements = INT8_BLOCK;

    read_region(&binding, call);
    for (int axis = 0; axis < output->rank; axis++) {
        struct loop loop = {.size = output->shape[axis]};

        for (int i = 0; i < TENSORS && tensor_at(call, i); i++) {
            loop.strides[i] = broadcast_stride(tensor_at(call, i), output, axis);
        }
        loops_add(&binding.loops, loop);
    }
    loops_finish(&binding.loops);
    binding.flat = pays_to_flatten(&binding.loops, call);
    for (int i = 0; i < TENSORS && tensor_at(call, i); i++) {
        binding.buffered[i] = across->strides[i] != 1 || (binding.flat && down->strides[i] == 0);
        elements = binding.buffered[i] ? BUFFER : elements;
    }
    binding.columns = within(across->size, 1, elements);
    binding.rows = within(elements / binding.columns, 1, down->size);
    binding.column_blocks = divide_up(across->size, binding.columns);
    binding.row_blocks = divide_up(down->size, binding.rows);
    binding.work = parallel_for_new(
        call, binding.column_blocks * binding.row_blocks * loops_iterations(&binding.loops, 2),
        run_blocks);
    return binding_new(call, &binding, sizeof binding, error);
}

#define OPERAND(with, ...)                                                                         \
    {                                                                                              \
        .dtypes = OPD_BIT(OPD_UINT8) | OPD_BIT(OPD_FLOAT32),                                       \
        .flags = OPD_OPERAND_QUANTIZED | (with), __VA_ARGS__                                       \
    }
#define SIGNATURE(...)                                                                             \
    {                                                                                              \
        INPUTS(OPERAND(OPD_OPERAND_IN_PLACE, __VA_ARGS__)), OUTPUTS(OPERAND(0, __VA_ARGS__))       \
    }

static const opd_signature signatures[] = {
    SIGNATURE(.layout = OPD_LAYOUT_SHARED, .density = OPD_PITCHED),
    SIGNATURE(.density = OPD_STRIDED),
};

#define POINTWISE(op, operation, ...)                                                              \
    {                                                                                              \
        PARALLEL_KERNEL("pointwise_int8", op), SIGNATURES(signatures),                             \
            .data = &(const enum int8_operation){operation}, .supports = supports, .bind = bind,   \
            .run = parallel_for_run, __VA_ARGS__                                                   \
    }
#define BINARY(op, operation)                                                                      \
    POINTWISE(op, operation, .claim = claim_binary, .fuses = op INT8_STAGES_FUSES)
#define ROUNDING(op, ...) POINTWISE(op, INT8_COPY, .claim = claim_rounding, __VA_ARGS__)

static const opd_kernel kernels[] = {
    BINARY("Add", INT8_ADD),
    BINARY("Sub", INT8_SUBTRACT),
    BINARY("Mul", INT8_MULTIPLY),
    ROUNDING("QuantizeLinear", .fuses = "QuantizeLinear [Lookup] [DequantizeLinear]"),
    ROUNDING("Lookup", .domain = OPD_DOMAIN, .fuses = "Lookup [DequantizeLinear]"),
    ROUNDING("DequantizeLinear", .fuses = NULL),
};

DEFINE_TABLE(int8_pointwise, kernels);

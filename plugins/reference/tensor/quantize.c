/* Conversions between real numbers and the integers that stand for them, and the host's Lookup. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

#define QUANTIZED_DTYPES                                                                           \
    (OPD_BIT(OPD_INT8) | OPD_BIT(OPD_UINT8) | OPD_BIT(OPD_INT16) | OPD_BIT(OPD_UINT16))
#define BYTE_DTYPES (OPD_BIT(OPD_INT8) | OPD_BIT(OPD_UINT8))

/* What a QuantizeLinear saturates to. Integers of less than a byte are held in one. */
struct target {
    int64_t onnx;
    opd_dtype dtype;
    double least;
    double most;
};

static const struct target targets[] = {
    {2, OPD_UINT8, 0, UINT8_MAX},   {3, OPD_INT8, INT8_MIN, INT8_MAX},
    {4, OPD_UINT16, 0, UINT16_MAX}, {5, OPD_INT16, INT16_MIN, INT16_MAX},
    {21, OPD_UINT8, 0, 15},         {22, OPD_INT8, -8, 7},
    {25, OPD_UINT8, 0, 3},          {26, OPD_INT8, -2, 1},
};

/* NULL if there is none. */
static const struct target *find_target(const opd_node *node)
{
    int64_t code = node_int(node, "output_dtype", 0);
    opd_dtype dtype = node_input(node, 2) ? node->inputs[2]->dtype : OPD_UINT8;

    for (const struct target *target = targets; target < targets + COUNT_OF(targets); target++) {
        if (code ? target->onnx == code : target->dtype == dtype) {
            return target;
        }
    }
    return NULL;
}

static bool is_per_tensor(const opd_node *node)
{
    return value_count(node->inputs[1]) == 1 &&
           (!node_input(node, 2) || value_count(node->inputs[2]) == 1);
}

/* The scale and the zero point each have one element, or one for each place or block on the axis.
 */
static opd_status check_parameters(const opd_node *node, opd_error *error)
{
    int64_t block = node_int(node, "block_size", 0);
    opd_value wanted = *node->inputs[0];
    int axis;

    TRY(check_dtype(node, 1, OPD_FLOAT_DTYPES, error));
    if (block < 0) {
        return INVALID(error, "block_size is %" PRId64 "; expected 0 or more", block);
    }
    if (is_per_tensor(node)) {
        return OPD_OK;
    }
    TRY(check_axis(node, 1, &axis, error));
    if (block > 0) {
        wanted.shape[axis] = wanted.shape[axis] / block + (wanted.shape[axis] % block != 0);
    } else {
        wanted.rank = 1;
        wanted.shape[0] = wanted.shape[axis];
    }
    for (size_t i = 1; i < node->input_count; i++) {
        if (value_count(node->inputs[i]) != 1) {
            TRY(check_shape(node, i, wanted.rank, wanted.shape, error));
        }
    }
    return OPD_OK;
}

/* The float dtype that an attribute names, or else that of the scale. */
static opd_status read_float_dtype(const opd_node *node, const char *name, opd_dtype *dtype,
                                   opd_error *error)
{
    *dtype = node->inputs[1]->dtype;
    if (node_int(node, name, 0)) {
        TRY(dtype_from_onnx(node_int(node, name, 0), dtype, error));
    }
    return dtype_is_float(*dtype)
               ? OPD_OK
               : INVALID(error, "%s is %s; expected a float", name, opd_dtype_name(*dtype));
}

static opd_status infer_quantize(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const struct target *target = find_target(node);
    opd_dtype precision;

    TRY(check_dtype(node, 0, OPD_FLOAT_DTYPES | OPD_BIT(OPD_INT32), error));
    TRY(check_dtype(node, 2, target ? OPD_BIT(target->dtype) : QUANTIZED_DTYPES, error));
    TRY(check_parameters(node, error));
    TRY(read_float_dtype(node, "precision", &precision, error));
    if (!target) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "output_dtype is ONNX type %" PRId64
                        "; expected an integer of 2 to 16 bits",
                        node_int(node, "output_dtype", 0));
    }
    value_set(outputs[0], target->dtype, node->inputs[0]->rank, node->inputs[0]->shape);
    return OPD_OK;
}

/* Beyond ONNX's rules, the zero point may be a float, as MatMulNBits has it. */
static opd_status infer_dequantize(const opd_node *node, opd_value *const *outputs,
                                   opd_error *error)
{
    TRY(check_dtype(node, 0, QUANTIZED_DTYPES | OPD_BIT(OPD_INT32), error));
    TRY(check_dtype(node, 2, OPD_BIT(node->inputs[0]->dtype) | OPD_FLOAT_DTYPES, error));
    TRY(check_parameters(node, error));
    value_set_like(outputs[0], node->inputs[0]);
    return read_float_dtype(node, "output_dtype", &outputs[0]->dtype, error);
}

static bool batch_linear(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    uint32_t blocked = node_int(node, "block_size", 0) ? ~0U : 0;

    (void)samples;
    return batch_along(node, is_per_tensor(node) ? 0 : OPD_BIT(node_axis(node, 1)) | blocked,
                       inputs, outputs);
}

struct quantizer {
    struct target target;
    opd_dtype precision; /* of the division */
};

static double round_to(opd_dtype dtype, double value)
{
    union element element = {0};

    element_set(dtype, &element, 0, value);
    return element_get(dtype, &element, 0);
}

/* The rows are y, x, the scale and the zero point. */
static void quantize_row(void *context, const struct row *rows)
{
    const struct quantizer *quantizer = context;
    double values[3][ROW_MAX];

    for (size_t i = 0; i < COUNT_OF(values); i++) {
        row_load(&rows[i + 1], values[i]);
    }
    for (int64_t i = 0; i < rows->length; i++) {
        double q = nearbyint(round_to(quantizer->precision, values[0][i] / values[1][i]));

        values[0][i] =
            fmin(fmax(q + values[2][i], quantizer->target.least), quantizer->target.most);
    }
    row_store(rows, values[0]);
}

static void dequantize_row(void *context, const struct row *rows)
{
    double values[3][ROW_MAX];

    (void)context;
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        row_load(&rows[i + 1], values[i]);
    }
    for (int64_t i = 0; i < rows->length; i++) {
        values[0][i] = (values[0][i] - values[2][i]) * values[1][i];
    }
    row_store(rows, values[0]);
}

static opd_tensor slice(opd_tensor tensor, int axis, int64_t first, int64_t count)
{
    int64_t rest = tensor.shape[axis] - first;

    tensor.data = tensor_at(&tensor, first * tensor.strides[axis]);
    tensor.shape[axis] = count < rest ? count : rest;
    return tensor;
}

/* A scale or a zero point, as it broadcasts against block `index` of the input. */
static opd_tensor parameter(const opd_call *call, size_t input, int64_t index)
{
    static uint8_t zero;
    const opd_tensor *given = call_input(call, input);

    if (!given || tensor_count(given) == 1) {
        return (opd_tensor){.data = given ? given->data : &zero,
                            .dtype = given ? given->dtype : OPD_UINT8};
    }
    int axis = node_axis(call->node, 1);
    opd_tensor tensor = *given;

    if (node_int(call->node, "block_size", 0)) {
        return slice(tensor, axis, index, 1);
    }
    while (tensor.rank < call->inputs[0]->rank - axis) {
        tensor.shape[tensor.rank++] = 1;
    }
    return tensor;
}

static void convert(const opd_call *call, row_task *task, void *context)
{
    int64_t block = is_per_tensor(call->node) ? 0 : node_int(call->node, "block_size", 0);
    int axis = node_axis(call->node, 1);
    int64_t count = block ? (call->inputs[0]->shape[axis] - 1) / block + 1 : 1;

    for (int64_t i = 0; i < count; i++) {
        opd_tensor y = block ? slice(*call->outputs[0], axis, i * block, block) : *call->outputs[0];
        opd_tensor x = block ? slice(*call->inputs[0], axis, i * block, block) : *call->inputs[0];
        opd_tensor scale = parameter(call, 1, i);
        opd_tensor zero_point = parameter(call, 2, i);

        for_each_row(call->host, (const opd_tensor *[]){&y, &x, &scale, &zero_point}, 4, task,
                     context);
    }
}

static opd_status run_quantize(const opd_call *call, opd_error *error)
{
    struct quantizer quantizer = {.target = *find_target(call->node)};

    TRY(read_float_dtype(call->node, "precision", &quantizer.precision, error));
    convert(call, quantize_row, &quantizer);
    return OPD_OK;
}

static opd_status run_dequantize(const opd_call *call, opd_error *error)
{
    (void)error;
    convert(call, dequantize_row, NULL);
    return OPD_OK;
}

/* ---- DynamicQuantizeLinear, whose scale depends on every sample, so it is never batched ---- */

static opd_status infer_dynamic(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    value_set(outputs[0], OPD_UINT8, node->inputs[0]->rank, node->inputs[0]->shape);
    value_set(outputs[1], OPD_FLOAT32, 0, node->inputs[0]->shape);
    value_set(outputs[2], OPD_UINT8, 0, node->inputs[0]->shape);
    return check_dtype(node, 0, OPD_BIT(OPD_FLOAT32), error);
}

static void widen_range(void *context, const struct row *rows)
{
    float *range = context;
    double values[ROW_MAX];

    row_load(rows, values);
    for (int64_t i = 0; i < rows->length; i++) {
        range[0] = fminf(range[0], (float)values[i]);
        range[1] = fmaxf(range[1], (float)values[i]);
    }
}

static opd_status run_dynamic(const opd_call *call, opd_error *error)
{
    const opd_tensor *tensors[] = {call->outputs[0], call->inputs[0], call->outputs[1],
                                   call->outputs[2]};
    float range[2] = {0, 0};

    (void)error;
    for_each_row(NULL, call->inputs, 1, widen_range, range);

    float scale = range[1] > range[0] ? (range[1] - range[0]) / UINT8_MAX : 1;

    tensor_set(call->outputs[1], 0, scale);
    tensor_set(call->outputs[2], 0, nearbyintf(-range[0] / scale));
    for_each_row(call->host, tensors, COUNT_OF(tensors), quantize_row,
                 &(struct quantizer){targets[0], OPD_FLOAT32});
    return OPD_OK;
}

/* ---- Lookup: y = table[the byte of x] ---- */

static opd_status infer_lookup(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    value_set(outputs[0], node->inputs[1]->dtype, node->inputs[0]->rank, node->inputs[0]->shape);
    TRY(check_dtype(node, 0, BYTE_DTYPES, error));
    TRY(check_dtype(node, 1, BYTE_DTYPES, error));
    return check_shape(node, 1, 1, (const int64_t[]){UINT8_MAX + 1}, error);
}

static bool batch_lookup(const opd_node *node, int64_t samples, const opd_batch *inputs,
                         opd_batch *outputs)
{
    (void)samples;
    return batch_along(node, 0, inputs, outputs);
}

static void look_up_row(void *context, const struct row *rows)
{
    const opd_tensor *table = context;
    const uint8_t *from = rows[1].data;
    uint8_t *to = rows[0].data;

    for (int64_t i = 0; i < rows->length; i++) {
        to[i * rows[0].stride] =
            ((const uint8_t *)table->data)[from[i * rows[1].stride] * table->strides[0]];
    }
}

static opd_status run_lookup(const opd_call *call, opd_error *error)
{
    opd_tensor table = *call->inputs[1];

    (void)error;
    for_each_row(call->host, (const opd_tensor *[]){call->outputs[0], call->inputs[0]}, 2,
                 look_up_row, &table);
    return OPD_OK;
}

#define LINEAR_RULES INT("axis"), INT("block_size"), INT("output_dtype")

/* "saturate" concerns only 8-bit floats. */
static const opd_operator operators[] = {
    {OPERATOR("QuantizeLinear", 10, 0), ARITY(2, 3, 1, 1),
     ATTRIBUTES(LINEAR_RULES, INT("precision"), INT("saturate")), .infer = infer_quantize,
     .batch = batch_linear},
    {OPERATOR("DequantizeLinear", 10, 0), ARITY(2, 3, 1, 1), ATTRIBUTES(LINEAR_RULES),
     .infer = infer_dequantize, .batch = batch_linear},
    {OPERATOR("DynamicQuantizeLinear", 11, 0), ARITY(1, 1, 3, 3), .infer = infer_dynamic},
    {OPERATOR("Lookup", 1, 0), .domain = OPD_DOMAIN, ARITY(2, 2, 1, 1), .infer = infer_lookup,
     .batch = batch_lookup},
};

static const opd_kernel kernels[] = {
    {KERNEL("QuantizeLinear", strided_numbers), THREADED, .supports = supports_any,
     .run = run_quantize},
    {KERNEL("DequantizeLinear", strided_numbers), THREADED, .supports = supports_any,
     .run = run_dequantize},
    {KERNEL("DynamicQuantizeLinear", strided_numbers), THREADED, .supports = supports_any,
     .run = run_dynamic},
    {KERNEL("Lookup", strided_numbers), .domain = OPD_DOMAIN, THREADED, .supports = supports_any,
     .run = run_lookup},
};

const opd_table quantize_table = TABLE(operators, kernels);

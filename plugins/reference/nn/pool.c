/* Max, average and Lp pooling, over a window or globally. */
#include "plugins/reference/nn/window_taps.h"

enum pooling {
    MAXIMUM,
    AVERAGE,
    NORM,
};

struct pool {
    const opd_call *call;
    struct window window;
    enum pooling pooling;
    double power;
    bool counts_padding;
    int64_t index_strides[OPD_MAX_RANK]; /* how MaxPool's Indices number the input's elements */
};

/* Some channels of one output pixel. */
struct pooled {
    int64_t index[OPD_MAX_RANK]; /* of the first */
    int64_t length;
    double values[ROW_MAX];
    int64_t places[ROW_MAX];
};

static opd_status infer_max(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    int64_t order = node_int(node, "storage_order", 0);

    if (order != 0 && order != 1) {
        return INVALID(error, "storage_order is %" PRId64 "; expected 0 or 1", order);
    }
    TRY(infer_windowed(node, outputs, error));
    if (node->output_count > 1) {
        value_set(outputs[1], OPD_INT64, outputs[0]->rank, outputs[0]->shape);
    }
    return OPD_OK;
}

static opd_status infer_norm(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    int64_t power = node_int(node, "p", 2);

    if (power < 1) {
        return INVALID(error, "p is %" PRId64 "; expected at least 1", power);
    }
    return infer_windowed(node, outputs, error);
}

/* Indices count from the start of the batch, so they tell a sample's place in it. */
static bool batch_pool(const opd_node *node, int64_t samples, const opd_batch *inputs,
                       opd_batch *outputs)
{
    (void)samples;
    return node->output_count == 1 && batch_along(node, ~UINT32_C(3), inputs, outputs);
}

static double most_taps(const struct window *window)
{
    double taps = 1;

    for (int axis = 0; axis < window->rank; axis++) {
        taps *= fmin((double)window->kernel[axis], (double)window->input[axis]);
    }
    return taps;
}

static opd_status supports_pool(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct window window;

    TRY(window_read(&window, call->node, error));
    return estimate_plain(call, (double)value_count(call->node->outputs[0]) * most_taps(&window),
                          estimate);
}

/* The taps on the input or its pads, but not on what ceil_mode adds beyond those. */
static double padded_taps(const struct window *window, const int64_t *pixel)
{
    double taps = 1;

    for (int axis = 0; axis < window->rank; axis++) {
        int64_t room = window->pad_begin[axis] + window->input[axis] + window->pad_end[axis] -
                       pixel[axis] * window->stride[axis];
        int64_t fitting = (room + window->dilation[axis] - 1) / window->dilation[axis];

        taps *= fmin((double)window->kernel[axis], (double)fitting);
    }
    return taps;
}

static void pool_tap(const struct pool *pool, struct pooled *pooled, const double *values,
                     int64_t place)
{
    for (int64_t i = 0; i < pooled->length; i++) {
        double value = values[i];

        if (pool->pooling == AVERAGE) {
            pooled->values[i] += value;
        } else if (pool->pooling == NORM) {
            pooled->values[i] += pow(fabs(value), pool->power);
        } else if (value > pooled->values[i] || isnan(value) || pooled->places[i] < 0) {
            pooled->values[i] = value;
            pooled->places[i] = place + i * pool->index_strides[1];
        }
    }
}

static void pool_channels(const struct pool *pool, const struct window_taps *taps,
                          struct pooled *pooled)
{
    const opd_tensor *input = pool->call->inputs[0];
    const int64_t *at = pooled->index;
    int64_t count = opd_shape_count(taps->rank, taps->count);
    int64_t index[WINDOW_MAX_RANK] = {0};
    double values[ROW_MAX];

    for (int64_t i = 0; i < pooled->length; i++) {
        pooled->values[i] = pool->pooling == MAXIMUM ? -INFINITY : 0;
        pooled->places[i] = -1;
    }
    for (int64_t tap = 0; tap < count; tap++) {
        int64_t offset = at[0] * input->strides[0] + at[1] * input->strides[1] +
                         taps_input_offset(taps, index, input->strides + 2);
        int64_t place = at[0] * pool->index_strides[0] + at[1] * pool->index_strides[1] +
                        taps_input_offset(taps, index, pool->index_strides + 2);

        row_load(&(struct row){tensor_at(input, offset), input->dtype, input->strides[1],
                               pooled->length},
                 values);
        pool_tap(pool, pooled, values, place);
        (void)index_next(taps->rank, taps->count, index);
    }

    double divisor = pool->counts_padding ? padded_taps(&pool->window, at + 2) : (double)count;

    for (int64_t i = 0; pool->pooling != MAXIMUM && i < pooled->length; i++) {
        double sum = pooled->values[i];

        pooled->values[i] = pool->pooling == AVERAGE ? sum / divisor : pow(sum, 1 / pool->power);
    }
}

static void pool_pixels(void *context, int64_t begin, int64_t end, size_t thread)
{
    const struct pool *pool = context;
    opd_tensor *const *outputs = pool->call->outputs;
    opd_tensor pixels = *outputs[0];
    struct pooled pooled = {0};
    struct window_taps taps;

    (void)thread;
    pixels.shape[1] = 1;
    for (int64_t pixel = begin; pixel < end; pixel++) {
        index_from_position(pixels.rank, pixels.shape, pixel, pooled.index);
        (void)taps_find(&taps, &pool->window, pooled.index + 2);
        for (; pooled.index[1] < pool->window.input_channels; pooled.index[1] += ROW_MAX) {
            struct row row = tensor_row_at(outputs[0], pooled.index, 1);

            pooled.length = row.length;
            pool_channels(pool, &taps, &pooled);
            row_store(&row, pooled.values);
            if (pool->call->output_count > 1) {
                row = tensor_row_at(outputs[1], pooled.index, 1);
                row_store_ints(&row, pooled.places);
            }
        }
    }
}

static opd_status run_pool(const opd_call *call, opd_error *error)
{
    const opd_node *node = call->node;
    const opd_tensor *input = call->inputs[0];
    bool column_major = node_int(node, "storage_order", 0);
    struct pool pool = {.call = call,
                        .pooling = *(const enum pooling *)call->kernel->data,
                        .power = (double)node_int(node, "p", 2),
                        .counts_padding = node_int(node, "count_include_pad", 0)};
    int64_t stride = 1;

    TRY(window_read(&pool.window, node, error));
    for (int axis = input->rank - 1; axis >= 0; axis--) {
        int next = column_major && axis >= 2 ? input->rank + 1 - axis : axis;

        pool.index_strides[next] = stride;
        stride *= input->shape[next];
    }
    parallel_for(call->host, tensor_count(call->outputs[0]) / input->shape[1],
                 (double)input->shape[1] * most_taps(&pool.window), pool_pixels, &pool);
    return OPD_OK;
}

#define POOL_RULES WINDOW_RULES, REQUIRED(INTS, "kernel_shape"), INT("ceil_mode")

static const opd_operator operators[] = {
    {OPERATOR("MaxPool", 1, 0), ARITY(1, 1, 1, 2), ATTRIBUTES(POOL_RULES, INT("storage_order")),
     .infer = infer_max, .batch = batch_pool},
    {OPERATOR("AveragePool", 1, 0), ARITY(1, 1, 1, 1),
     ATTRIBUTES(POOL_RULES, INT("count_include_pad")), .infer = infer_windowed,
     .batch = batch_pool},
    {OPERATOR("LpPool", 2, 0), ARITY(1, 1, 1, 1), ATTRIBUTES(POOL_RULES, INT("p")),
     .infer = infer_norm, .batch = batch_pool},
    {OPERATOR("GlobalMaxPool", 1, 0), ARITY(1, 1, 1, 1), .infer = infer_windowed,
     .batch = batch_pool},
    {OPERATOR("GlobalAveragePool", 1, 0), ARITY(1, 1, 1, 1), .infer = infer_windowed,
     .batch = batch_pool},
    {OPERATOR("GlobalLpPool", 2, 0), ARITY(1, 1, 1, 1), ATTRIBUTES(INT("p")), .infer = infer_norm,
     .batch = batch_pool},
};

#define POOL(kind)                                                                                 \
    THREADED, .data = &(const enum pooling){kind}, .supports = supports_pool, .run = run_pool

static const opd_kernel kernels[] = {
    {KERNEL("MaxPool", strided_numbers), POOL(MAXIMUM)},
    {KERNEL("AveragePool", strided_floats), POOL(AVERAGE)},
    {KERNEL("LpPool", strided_floats), POOL(NORM)},
    {KERNEL("GlobalMaxPool", strided_floats), POOL(MAXIMUM)},
    {KERNEL("GlobalAveragePool", strided_floats), POOL(AVERAGE)},
    {KERNEL("GlobalLpPool", strided_floats), POOL(NORM)},
};

const opd_table pool_table = TABLE(operators, kernels);

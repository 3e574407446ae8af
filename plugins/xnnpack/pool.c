/* Max and average pooling in up to three dimensions. A global pool, or a mean over all spatial
 * axes, is a window as large as the image. */
#include "plugins/common/arguments.h"
#include "plugins/common/window.h"
#include "plugins/xnnpack/plugin.h"
#include "plugins/xnnpack/vec4.h"

#include <math.h>
#include <stdlib.h>

#define VECTORS 4
#define BLOCK (4 * VECTORS) /* channels at a time; the last block reads into the padding */
#define PARTIAL_SUM 64      /* pixels; one long sum would lose the small terms of a large image */

struct pool {
    struct window window; /* of rank 3 */
    bool maximum;
    bool counts_pads;
    int64_t input_pitch;
    int64_t output_pitch;
    int64_t blocks; /* in a pixel */
    int64_t items;  /* blocks in the output */
    size_t tasks;
};

/* The taps of one output pixel that lie in the image. */
struct taps {
    int64_t first; /* offset in the input */
    int64_t counts[3];
    int64_t steps[3];
    float divisor;
};

static opd_status read_mean(struct window *window, const opd_node *node, opd_error *error)
{
    const opd_value *input = node->inputs[0];
    uint32_t axes = 0;

    if (reduce_axes(node, &axes, NULL) || axes != OPD_BIT(input->rank) - OPD_BIT(2)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the axes are not just the spatial ones");
    }
    *window = (struct window){.rank = input->rank - 2, .input_channels = input->shape[1]};
    for (int axis = 0; axis < window->rank; axis++) {
        window->input[axis] = window->kernel[axis] = input->shape[axis + 2];
        window->output[axis] = window->stride[axis] = window->dilation[axis] = 1;
    }
    return OPD_OK;
}

static opd_status read_pool(struct pool *pool, const opd_node *node, opd_error *error)
{
    if (value_count(node->inputs[0]) == 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the input is empty");
    }
    opd_status status = node_is(node, "ReduceMean") ? read_mean(&pool->window, node, error)
                                                    : window_read(&pool->window, node, error);

    if (status) {
        return status;
    }
    window_widen(&pool->window, 3);
    pool->maximum = node_is(node, "MaxPool") || node_is(node, "GlobalMaxPool");
    pool->counts_pads = node_int(node, "count_include_pad", 0) != 0;
    pool->blocks = (pool->window.input_channels + BLOCK - 1) / BLOCK;
    pool->items = value_count(node->outputs[0]) / pool->window.input_channels * pool->blocks;
    return OPD_OK;
}

static double taps_in_all(const struct pool *pool)
{
    const int64_t *kernel = pool->window.kernel;

    return (double)pool->items * BLOCK * (double)kernel[0] * (double)kernel[1] * (double)kernel[2];
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct pool pool;
    opd_status status = read_pool(&pool, call->node, error);

    if (status) {
        return status;
    }
    double elements =
        (double)(value_count(call->node->inputs[0]) + value_count(call->node->outputs[0]));
    double taps = taps_in_all(&pool);
    double taps_per_ns = pool.maximum ? 6 : 12;

    estimate->flops = taps / (double)(pool.blocks * BLOCK) * (double)pool.window.input_channels;
    estimate->cost = CALL_NS + taps / taps_per_ns + elements * sizeof(float) / BYTES_PER_NS;
    return OPD_OK;
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_tensor *output = call->outputs[0];
    struct pool *pool = malloc(sizeof *pool);
    opd_status status = pool ? read_pool(pool, call->node, error)
                             : OPD_FAIL(error, OPD_OVERLOADED, "there is too little memory");

    if (status) {
        free(pool);
        return status;
    }
    pool->input_pitch = pixel_pitch(call->inputs[0]);
    pool->output_pitch = output->rank > 2 ? pixel_pitch(output) : output->strides[0];
    pool->tasks = vec4_tasks(call->host, taps_in_all(pool));
    call->binding = pool;
    return OPD_OK;
}

static void unbind(const opd_host *host, void *binding)
{
    (void)host;
    free(binding);
}

/* How many taps of a window that starts at `start` lie before `limit`. */
static int64_t taps_before(const struct window *window, int axis, int64_t start, int64_t limit)
{
    int64_t dilation = window->dilation[axis];

    if (start >= limit) {
        return 0;
    }
    if (start + (window->kernel[axis] - 1) * dilation < limit) {
        return window->kernel[axis];
    }
    return (limit - start + dilation - 1) / dilation;
}

static void find_taps(struct taps *taps, const struct pool *pool, int64_t pixel)
{
    const struct window *window = &pool->window;
    int64_t stride = pool->input_pitch;

    taps->first = 0;
    taps->divisor = 1;
    for (int axis = 2; axis >= 0; axis--) {
        int64_t size = window->input[axis];
        int64_t start =
            pixel % window->output[axis] * window->stride[axis] - window->pad_begin[axis];
        int64_t skipped = taps_before(window, axis, start, 0);
        int64_t count = taps_before(window, axis, start, size) - skipped;
        int64_t padded = taps_before(window, axis, start, size + window->pad_end[axis]);

        taps->first += count > 0 ? (start + skipped * window->dilation[axis]) * stride : 0;
        taps->counts[axis] = count;
        taps->steps[axis] = count > 1 ? window->dilation[axis] * stride : 0;
        taps->divisor *= (float)(pool->counts_pads ? padded : count);
        pixel /= window->output[axis];
        stride *= size;
    }
    taps->first += pixel * stride;
}

static inline void add_row(vec4 *sums, const float *from, int64_t count, int64_t step)
{
    for (int64_t x = 0; x < count;) {
        int64_t end = count - x < PARTIAL_SUM ? count : x + PARTIAL_SUM;
        vec4 partial[VECTORS] = {0};

        for (; x < end; x++) {
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) {
                partial[v] += vec4_load(from + x * step + 4 * v);
            }
        }
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) {
            sums[v] += partial[v];
        }
    }
}

static inline void max_row(vec4 *maxima, const float *from, int64_t count, int64_t step)
{
    for (int64_t x = 0; x < count; x++) {
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) {
            maxima[v] = vec4_max(maxima[v], vec4_load(from + x * step + 4 * v));
        }
    }
}

static void pool_block(float *to, const float *from, int64_t channels, const struct taps *taps,
                       bool maximum)
{
    vec4 start = vec4_splat(maximum ? -INFINITY : 0);
    vec4 results[VECTORS] = {start, start, start, start};

    for (int64_t z = 0; z < taps->counts[0]; z++) {
        for (int64_t y = 0; y < taps->counts[1]; y++) {
            const float *row = from + z * taps->steps[0] + y * taps->steps[1];

            if (maximum) {
                max_row(results, row, taps->counts[2], taps->steps[2]);
            } else {
                add_row(results, row, taps->counts[2], taps->steps[2]);
            }
        }
    }
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) {
        vec4_store(to + 4 * v, maximum ? results[v] : results[v] / taps->divisor, channels - 4 * v);
    }
}

static void pool_task(void *context, size_t task)
{
    const opd_call *call = context;
    const struct pool *pool = call->binding;
    const float *input = call->inputs[0]->data;
    float *output = call->outputs[0]->data;
    int64_t channels = pool->window.input_channels;
    int64_t item = pool->items * (int64_t)task / (int64_t)pool->tasks;
    int64_t end = pool->items * (int64_t)(task + 1) / (int64_t)pool->tasks;
    int64_t channel = item % pool->blocks * BLOCK;

    for (int64_t pixel = item / pool->blocks; item < end; pixel++, channel = 0) {
        struct taps taps;

        find_taps(&taps, pool, pixel);
        for (; channel < channels && item < end; channel += BLOCK, item++) {
            pool_block(output + pixel * pool->output_pitch + channel, input + taps.first + channel,
                       channels - channel, &taps, pool->maximum);
        }
    }
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct pool *pool = call->binding;

    (void)error;
    call->host->parallel(call->host, pool->tasks, pool_task, (void *)call);
    return OPD_OK;
}

#define PIXELS .dtypes = F32, .layout = OPD_LAYOUT_CHANNELS_LAST, .density = OPD_PITCHED

/* MaxPool's indices, which are no floats, do not fit. */
static const opd_signature signatures[] = {
    {INPUTS({PIXELS, .ranks = IMAGE_RANKS}), OUTPUTS({PIXELS})},
};

#define KERNEL                                                                                     \
    .size = sizeof(opd_kernel), .name = "pool_nhwc", .flags = OPD_KERNEL_THREADED,                 \
    SIGNATURES(signatures), .supports = supports, .bind = bind, .unbind = unbind, .run = run

static const opd_kernel kernels[] = {
    {KERNEL, .op = "MaxPool"},
    {KERNEL, .op = "AveragePool"},
    {KERNEL, .op = "GlobalMaxPool"},
    {KERNEL, .op = "GlobalAveragePool"},
    {KERNEL, .op = "ReduceMean", .claim = claim_first_input},
};

const opd_table pool_table = {.size = sizeof(opd_table), KERNELS(kernels)};

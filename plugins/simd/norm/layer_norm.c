/* LayerNormalization and RMSNormalization, and the former as exporters spell it before opset 17, or
 * over the channels:
 *
 *     d = x - mean(x);  y = d / sqrt(mean(d ^ 2) + epsilon) [* scale] [+ bias]
 *
 * A region's inputs are x, the scale and the bias. An item is one row or, over the last axes of a
 * channels-last tensor, one run of pixels. */
#include "plugins/common/arguments.h"
#include "plugins/simd/core/loops.h"
#include "plugins/simd/norm/reduce_dims.h"
#include "plugins/simd/ukernels/reduce.h"

#define MAX_NODES 10
#define CHUNK_PIXELS 16 /* summed in registers, so that rounding errors grow slowly */

enum {
    INPUT_X,
    INPUT_SCALE,
    INPUT_BIAS,
    INPUT_COUNT,
};

struct layer_norm {
    struct parallel_for work;
    struct reduce_dims dims;
    bool centred;
    float epsilon;
    int64_t input_pitch;
    int64_t output_pitch;
    uint32_t axes;

    /* If `by_pixels`, the dims are [runs, pixels, channels]. The workspace has the scale and the
     * bias in the order of x's memory, and then each thread's statistics. */
    bool by_pixels;
    bool across_channels; /* else each channel has statistics of its own */
    struct parallel_for reorder;
    struct loops pixels; /* with a stride per input */
    int64_t channel_strides[INPUT_COUNT];
    int64_t table; /* floats for the scale, and for the bias */
    int64_t row;   /* floats for one statistic */
};

struct match {
    const opd_node *nodes[MAX_NODES];
    size_t count;
    uint32_t axes;
    double epsilon;
};

/* The axes of a ReduceMean that keeps them; 0 for any other node. */
static uint32_t mean_axes(const opd_node *node)
{
    uint32_t axes = 0;

    if (node_is(node, "ReduceMean") && node_int(node, "keepdims", 1)) {
        (void)reduce_axes(node, &axes, NULL);
    }
    return axes;
}

static const opd_node *consumer_of(const opd_node *node, const char *op)
{
    const opd_node *next = node ? value_sole_consumer(node->outputs[0]) : NULL;

    return node_is(next, op) && legacy_broadcast_shift(next) == 0 ? next : NULL;
}

static bool is_scalar_for(const opd_value *value, const opd_value *x, double *scalar)
{
    return value->rank <= x->rank && value_scalar(value, scalar);
}

static bool is_square(const opd_node *node, const opd_value *value)
{
    double exponent;

    if (node_is(node, "Mul")) {
        return node->inputs[0] == value && node->inputs[1] == value;
    }
    return node_is(node, "Pow") && node->inputs[0] == value &&
           is_scalar_for(node->inputs[1], value, &exponent) && exponent == 2;
}

static bool match_spelled_out(struct match *match, const opd_node *mean)
{
    const opd_value *x = mean->inputs[0];
    const opd_value *centre = mean->outputs[0];
    const opd_node *square = NULL;

    *match = (struct match){.nodes = {mean}, .count = 1, .axes = mean_axes(mean)};
    if (!match->axes || centre->consumer_count > 2) {
        return false;
    }
    /* The difference may be computed twice. */
    for (size_t i = 0; i < centre->consumer_count; i++) {
        const opd_node *difference = centre->consumers[i];
        const opd_value *distance = difference->outputs[0];

        if (!node_is(difference, "Sub") || difference->inputs[0] != x) {
            return false;
        }
        match->nodes[match->count++] = difference;
        for (size_t j = 0; j < distance->consumer_count; j++) {
            square = is_square(distance->consumers[j], distance) ? distance->consumers[j] : square;
        }
    }
    const opd_node *variance = consumer_of(square, "ReduceMean");
    const opd_node *sum = consumer_of(variance, "Add");
    const opd_node *root = consumer_of(sum, "Sqrt");
    const opd_node *quotient = consumer_of(root, "Div");

    if (!quotient || mean_axes(variance) != match->axes ||
        !is_scalar_for(other_input(sum, variance->outputs[0]), x, &match->epsilon)) {
        return false;
    }
    const opd_node *dividend = quotient->inputs[0]->producer;
    if (dividend != match->nodes[1] && dividend != match->nodes[match->count - 1]) {
        return false;
    }
    const opd_node *rest[] = {square, variance, sum, root, quotient};
    memcpy(match->nodes + match->count, rest, sizeof rest);
    match->count += COUNT_OF(rest);
    return true;
}

static void claim_spelled_out(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    static const char *const affine[] = {"Mul", "Add"};
    const opd_value *inputs[3] = {node->inputs[0]};
    struct match match;

    (void)kernel;
    if (!match_spelled_out(&match, node)) {
        return;
    }
    opd_region region = {.size = sizeof region,
                         .nodes = match.nodes,
                         .node_count = match.count,
                         .inputs = inputs,
                         .input_count = 1};

    offer->take(offer, &region);
    for (size_t i = 0; i < COUNT_OF(affine); i++) {
        inputs[i + 1] = region_extend(&region, match.nodes, affine[i], match.axes);
        if (inputs[i + 1]) {
            region.input_count = i + 2;
            offer->take(offer, &region);
        }
    }
}

/* False unless the axes are the last of a channels-last tensor. */
static bool read_pixels(struct layer_norm *norm, const opd_call *call)
{
    const opd_value *x = call->region->inputs[INPUT_X];
    int first = __builtin_ctz(norm->axes);

    norm->across_channels = first < 2;
    norm->dims = (struct reduce_dims){1, 1, 1};
    for (int axis = 0; axis < x->rank; axis++) {
        int64_t *size = axis < first ? &norm->dims.outer : &norm->dims.length;

        *(axis == 1 ? &norm->dims.inner : size) *= x->shape[axis];
    }
    return call_is_channels_last(call) && norm->axes == OPD_BIT(x->rank) - OPD_BIT(first);
}

static opd_status read_norm(struct layer_norm *norm, const opd_call *call, opd_error *error)
{
    const opd_region *region = call->region;
    const opd_node *node = call->node;
    struct match match = {.epsilon = node_float(node, "epsilon", 1e-5F)};

    if (region->node_count > 1) {
        match_spelled_out(&match, node);
    } else {
        match.axes = OPD_BIT(node->inputs[0]->rank) - OPD_BIT(node_axis(node, -1));
    }
    *norm = (struct layer_norm){.centred = !node_is(node, "RMSNormalization"),
                                .epsilon = (float)match.epsilon,
                                .axes = match.axes,
                                .by_pixels = call->signature->inputs[1].density == OPD_STRIDED};
    if (node->output_count > 1) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it gives no statistics");
    }
    if (norm->by_pixels) {
        if (!read_pixels(norm, call)) {
            return OPD_FAIL(error, OPD_UNSUPPORTED, "the axes are not the last of an image");
        }
    } else if (!reduce_dims_read(&norm->dims, call, match.axes) || norm->dims.inner > 1) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the axes are not the innermost in this layout");
    }
    for (size_t i = 1; i < region->input_count; i++) {
        if (region->inputs[i] && !lies_along(region->inputs[i], node->inputs[0], match.axes)) {
            return OPD_FAIL(error, OPD_UNSUPPORTED, "the scale or the bias is not one whole row");
        }
    }
    return OPD_OK;
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct layer_norm norm;

    if (read_norm(&norm, call, error)) {
        return OPD_UNSUPPORTED;
    }
    double length = (double)norm.dims.length;
    double lanes = norm.by_pixels ? (length + 2) * (double)round_up(norm.dims.inner, LANES)
                                  : length + 8 * LANES;

    memory_bound_estimate(call, 8 * (double)norm.dims.outer * lanes, estimate);
    estimate->flops = 8 * (double)value_count(call->region->inputs[INPUT_X]);
    return OPD_OK;
}

/* The statistics of several rows are taken together, so that their long chains overlap. */
#define ROWS_AT_ONCE 4

static void normalize_rows(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct layer_norm *norm = call->binding;
    const float *scale = call_input(call, INPUT_SCALE) ? call->inputs[INPUT_SCALE]->data : NULL;
    const float *bias = call_input(call, INPUT_BIAS) ? call->inputs[INPUT_BIAS]->data : NULL;
    int64_t length = norm->dims.length;
    float partition = 1 / (float)length;

    (void)thread;
    for (int64_t row = first; row < end; row += ROWS_AT_ONCE) {
        const float *from = (const float *)call->inputs[0]->data + row * norm->input_pitch;
        float *to = (float *)call->outputs[0]->data + row * norm->output_pitch;
        int64_t count = least(ROWS_AT_ONCE, end - row);
        float centres[ROWS_AT_ONCE] = {0};
        float rests[ROWS_AT_ONCE]; /* from the centre to the mean */
        float factors[ROWS_AT_ONCE];

        for (int64_t j = 0; norm->centred && j < count; j++) {
            centres[j] = reduce_row(REDUCE_SUM, from + j * norm->input_pitch, length) * partition;
        }
        for (int64_t j = 0; j < count; j++) {
            struct moments moments =
                moments_about(centres[j], from + j * norm->input_pitch, length);

            rests[j] = norm->centred ? moments.sum * partition : 0;
            float variance = moments.squares * partition - rests[j] * rests[j];
            factors[j] = 1 / sqrtf((variance < 0 ? 0 : variance) + norm->epsilon);
        }
        for (int64_t j = 0; j < count; j++, from += norm->input_pitch, to += norm->output_pitch) {
            for (int64_t i = 0; i < length; i += LANES) {
                vec y = (vec_load(from + i) - centres[j] - rests[j]) * factors[j];

                y = vec_fma(y, scale ? vec_load(scale + i) : vec_splat(1.0F),
                            bias ? vec_load(bias + i) : vec_zero());
                vec_store_up_to(to + i, y, length - i);
            }
        }
    }
}

static float *table_of(const opd_call *call, int input)
{
    const struct layer_norm *norm = call->binding;

    return (float *)call->workspace + (input - INPUT_SCALE) * norm->table;
}

/* Fills the tables. An item is a chunk of pixels, which both orders keep in the cache. */
static void reorder_chunks(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct layer_norm *norm = call->binding;
    int64_t channels = norm->across_channels ? norm->dims.inner : 1;

    (void)thread;
    for (int64_t start = first * CHUNK_PIXELS; start < end * CHUNK_PIXELS; start += CHUNK_PIXELS) {
        int64_t count = least(CHUNK_PIXELS, norm->dims.length - start);
        int64_t offsets[CHUNK_PIXELS][LOOPS_TENSORS];

        for (int64_t pixel = 0; pixel < count; pixel++) {
            loops_locate(&norm->pixels, 0, start + pixel, offsets[pixel]);
        }
        for (int input = INPUT_SCALE; input < INPUT_COUNT; input++) {
            const float neutral = input == INPUT_SCALE ? 1 : 0;
            const float *from = call_input(call, input) ? call->inputs[input]->data : &neutral;
            float *to = table_of(call, input) + start * channels;

            for (int64_t i = 0; i < channels; i++) {
                for (int64_t pixel = 0; pixel < count; pixel++) {
                    to[pixel * channels + i] =
                        from[i * norm->channel_strides[input] + offsets[pixel][input]];
                }
            }
        }
    }
}

/* Sets each channel's mean distance from its centre in a run of pixels, and its mean square. */
static void measure_pixels(const struct layer_norm *norm, const float *from, const float *centres,
                           float *means, float *squares)
{
    int64_t length = norm->dims.length;
    int64_t channels = norm->dims.inner;
    float partition = 1 / (float)(length * (norm->across_channels ? channels : 1));

    memset(means, 0, norm->row * sizeof(float));
    memset(squares, 0, norm->row * sizeof(float));
    for (int64_t start = 0; start < length; start += CHUNK_PIXELS) {
        int64_t stop = least(start + CHUNK_PIXELS, length);

        for (int64_t i = 0; i < channels; i += LANES) {
            vec centre = vec_load(centres + i);
            vec sum = vec_zero();
            vec square = vec_zero();

            for (int64_t pixel = start; pixel < stop; pixel++) {
                vec distance = vec_load(from + pixel * norm->input_pitch + i) - centre;

                sum += distance;
                square = vec_fma(distance, distance, square);
            }
            vec_store(means + i, vec_fma(sum, vec_splat(partition), vec_load(means + i)));
            vec_store(squares + i, vec_fma(square, vec_splat(partition), vec_load(squares + i)));
        }
    }
    if (norm->across_channels) {
        vec mean = vec_splat(reduce_row(REDUCE_SUM, means, channels));
        vec square = vec_splat(reduce_row(REDUCE_SUM, squares, channels));

        for (int64_t i = 0; i < channels; i += LANES) {
            vec_store(means + i, mean);
            vec_store(squares + i, square);
        }
    }
}

/* A thread's statistics, each with a float per channel. */
enum {
    CENTRES,
    RESTS, /* from the centre to the mean */
    MULTIPLIERS,
    STATISTICS,
};

INLINE void apply_pixels(const opd_call *call, bool across_channels, float *to, const float *from,
                         const float *statistics)
{
    const struct layer_norm norm = *(const struct layer_norm *)call->binding;
    const float *scale = table_of(call, INPUT_SCALE);
    const float *bias = table_of(call, INPUT_BIAS);
    int64_t channels = norm.dims.inner;

    for (int64_t pixel = 0; pixel < norm.dims.length; pixel++) {
        for (int64_t i = 0; i < channels; i += LANES) {
            vec y = vec_load(from + i) - vec_load(statistics + CENTRES * norm.row + i) -
                    vec_load(statistics + RESTS * norm.row + i);

            y = vec_fma(y * vec_load(statistics + MULTIPLIERS * norm.row + i),
                        across_channels ? vec_load(scale + i) : vec_splat(*scale),
                        across_channels ? vec_load(bias + i) : vec_splat(*bias));
            vec_store_up_to(to + i, y, channels - i);
        }
        from += norm.input_pitch;
        to += norm.output_pitch;
        scale += across_channels ? channels : 1;
        bias += across_channels ? channels : 1;
    }
}

static void normalize_pixels(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct layer_norm *norm = call->binding;
    float *statistics = table_of(call, INPUT_COUNT) + thread * STATISTICS * norm->row;
    float *centres = statistics + CENTRES * norm->row;
    float *rests = statistics + RESTS * norm->row;
    float *factors = statistics + MULTIPLIERS * norm->row;

    for (int64_t item = first; item < end; item++) {
        int64_t pixel = item * norm->dims.length;
        const float *from = (const float *)call->inputs[INPUT_X]->data + pixel * norm->input_pitch;
        float *to = (float *)call->outputs[0]->data + pixel * norm->output_pitch;

        memset(centres, 0, norm->row * sizeof(float));
        if (norm->centred) {
            measure_pixels(norm, from, centres, rests, factors);
            memcpy(centres, rests, norm->row * sizeof(float));
        }
        measure_pixels(norm, from, centres, rests, factors);
        for (int64_t i = 0; i < norm->dims.inner; i += LANES) {
            vec rest = norm->centred ? vec_load(rests + i) : vec_zero();
            vec variance = vec_at_least(vec_load(factors + i) - rest * rest, vec_zero());

            vec_store(rests + i, rest);
            vec_store(factors + i, 1.0F / vec_sqrt(variance + norm->epsilon));
        }
        if (norm->across_channels) {
            apply_pixels(call, true, to, from, statistics);
        } else {
            apply_pixels(call, false, to, from, statistics);
        }
    }
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct layer_norm *norm = call->binding;

    if (norm->by_pixels) {
        parallel_for_execute(call, &norm->reorder);
    }
    return parallel_for_run(call, error);
}

static void bind_pixels(struct layer_norm *norm, opd_call *call)
{
    const opd_tensor *x = call->inputs[INPUT_X];
    int64_t line = OPD_ALIGNMENT / sizeof(float);

    for (int axis = __builtin_ctz(norm->axes); axis < x->rank; axis++) {
        struct loop loop = {.size = x->shape[axis]};

        for (int input = 0; input < INPUT_COUNT; input++) {
            const opd_tensor *tensor = call_input(call, input);
            int own = tensor ? axis - x->rank + tensor->rank : -1;

            loop.strides[input] = own < 0 ? 0 : tensor->strides[own];
        }
        if (axis == 1) {
            memcpy(norm->channel_strides, loop.strides, sizeof norm->channel_strides);
        } else {
            loops_add(&norm->pixels, loop);
        }
    }
    loops_finish(&norm->pixels);
    norm->input_pitch = pixel_pitch(x);
    norm->output_pitch = pixel_pitch(call->outputs[0]);
    norm->row = round_up(norm->dims.inner, line);
    norm->table =
        round_up(norm->dims.length * (norm->across_channels ? norm->dims.inner : 1) + LANES, line);
    norm->work = parallel_for_new(call, norm->dims.outer, normalize_pixels);
    norm->reorder =
        parallel_for_new(call, divide_up(norm->dims.length, CHUNK_PIXELS), reorder_chunks);
    norm->reorder.threads = norm->across_channels ? norm->reorder.threads : 1;
    call->workspace_bytes =
        (2 * norm->table + norm->work.threads * STATISTICS * norm->row) * sizeof(float);
}

static opd_status bind(opd_call *call, opd_error *error)
{
    struct layer_norm norm;
    opd_status status = read_norm(&norm, call, error);

    if (status) {
        return status;
    }
    if (norm.by_pixels) {
        bind_pixels(&norm, call);
    } else {
        norm.input_pitch = reduce_dims_pitch(&norm.dims, call, call->inputs[0]);
        norm.output_pitch = reduce_dims_pitch(&norm.dims, call, call->outputs[0]);
        norm.work = parallel_for_new(call, norm.dims.outer, normalize_rows);
    }
    return binding_new(call, &norm, sizeof norm, error);
}

/* clang-format off */
#define PIXEL_SIGNATURE \
    {INPUTS(PIXELS_WITH(OPD_OPERAND_IN_PLACE), FLOATS(.density = OPD_STRIDED)), OUTPUTS(PIXELS)}
/* clang-format on */

static const opd_signature last_axes[] = {REDUCE_SIGNATURES, PIXEL_SIGNATURE};
static const opd_signature any_axes[] = {REDUCE_SIGNATURES, CHANNEL_REDUCE_SIGNATURE,
                                         PIXEL_SIGNATURE};

/* clang-format off */
#define LAYER_NORM(op, signatures) \
    PARALLEL_KERNEL("layer_norm", op), SIGNATURES(signatures), .supports = supports, .bind = bind, \
    .run = run
/* clang-format on */

static const opd_kernel kernels[] = {
    {LAYER_NORM("LayerNormalization", last_axes)},
    {LAYER_NORM("RMSNormalization", last_axes)},
    {
        LAYER_NORM("ReduceMean", any_axes),
        .fuses = "ReduceMean Sub Pow|Mul ReduceMean Add Sqrt Div [Mul] [Add]",
        .claim = claim_spelled_out,
    },
};

DEFINE_TABLE(layer_norm, kernels);

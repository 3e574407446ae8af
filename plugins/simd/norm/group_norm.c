/* Instance- and GroupNormalization, and the latter as PyTorch spells it:
 *
 *     Reshape to [N, groups, -1], InstanceNormalization, Reshape back [* scale] [+ bias]
 *
 * It takes three passes. The first finds the moments of each channel in each chunk of pixels, the
 * second joins them into each channel's factors, and the third applies those. */
#include "plugins/simd/core/parallel_for.h"
#include "plugins/simd/ukernels/reduce.h"

#define CHUNK_PIXELS 128 /* channels-last */
#define CHUNK_PLANE 4096 /* contiguous */

/* The scale and the bias are per group or per channel. Any after x may be absent. */
enum {
    INPUT_X,
    INPUT_SCALE,
    INPUT_BIAS,
    INPUT_OUTER_SCALE,
    INPUT_OUTER_BIAS,
    INPUT_COUNT,
};

/* The workspace has, for each sample, three rows of channels per chunk, and three more. */
enum {
    CENTRE,
    SUM,
    SQUARES,
    TABLE_ROWS,
    SCALE = SUM, /* in the last three */
    SHIFT = SQUARES,
};

struct group_norm {
    struct parallel_for measure;
    struct parallel_for join;
    struct parallel_for apply;
    struct activation activation;
    double epsilon;
    int64_t channels;
    int64_t groups;
    int64_t pixels;
    int64_t chunks;
    int64_t row; /* floats in a row of the workspace */
};

/* One item of the first and last passes. A contiguous tensor has items for each channel. */
struct chunk {
    int64_t sample;
    int64_t channel;
    int64_t index;
    int64_t start; /* counted through all samples, and all channels if contiguous */
    int64_t count;
};

static struct chunk find_chunk(const struct group_norm *norm, int64_t item, int64_t planes)
{
    int64_t plane = item / norm->chunks;
    int64_t index = item % norm->chunks;
    int64_t start = part_start(norm->pixels, norm->chunks, index);

    return (struct chunk){plane / planes, plane % planes, index, plane * norm->pixels + start,
                          part_start(norm->pixels, norm->chunks, index + 1) - start};
}

static float *table_of(const opd_call *call, int64_t sample, int64_t chunk)
{
    const struct group_norm *norm = call->binding;

    return (float *)call->workspace +
           (sample * (norm->chunks + 1) + chunk) * TABLE_ROWS * norm->row;
}

static void measure_pixels(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct group_norm *norm = call->binding;
    int64_t pitch = channel_pitch(call->inputs[INPUT_X]);

    (void)thread;
    for (int64_t item = first; item < end; item++) {
        struct chunk chunk = find_chunk(norm, item, 1);
        const float *from = (const float *)call->inputs[INPUT_X]->data + chunk.start * pitch;
        float *table = table_of(call, chunk.sample, chunk.index);

        for (int64_t i = 0; i < norm->channels; i += LANES) {
            vec centre = vec_zero();
            vec sum = vec_zero();
            vec squares = vec_zero();

            for (int64_t pixel = 0; pixel < chunk.count; pixel++) {
                centre += vec_load(from + pixel * pitch + i);
            }
            centre /= (float)chunk.count;
            for (int64_t pixel = 0; pixel < chunk.count; pixel++) {
                vec distance = vec_load(from + pixel * pitch + i) - centre;

                sum += distance;
                squares = vec_fma(distance, distance, squares);
            }
            vec_store(table + CENTRE * norm->row + i, centre);
            vec_store(table + SUM * norm->row + i, sum);
            vec_store(table + SQUARES * norm->row + i, squares);
        }
    }
}

static void measure_planes(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct group_norm *norm = call->binding;

    (void)thread;
    for (int64_t item = first; item < end; item++) {
        struct chunk chunk = find_chunk(norm, item, norm->channels);
        float *table = table_of(call, chunk.sample, chunk.index) + chunk.channel;
        struct moments moments =
            moments_of((const float *)call->inputs[INPUT_X]->data + chunk.start, chunk.count);

        table[CENTRE * norm->row] = moments.centre;
        table[SUM * norm->row] = moments.sum;
        table[SQUARES * norm->row] = moments.squares;
    }
}

static double parameter(const opd_call *call, size_t input, int64_t channel, double fallback)
{
    const struct group_norm *norm = call->binding;
    const opd_tensor *tensor = call_input(call, input);

    if (!tensor) {
        return fallback;
    }
    return ((const float *)tensor->data)[channel / (norm->channels / tensor_count(tensor))];
}

static void join_group(const opd_call *call, int64_t sample, int64_t first, int64_t end)
{
    const struct group_norm *norm = call->binding;
    double origin = table_of(call, sample, 0)[CENTRE * norm->row + first];
    double sum = 0;
    double squares = 0;

    for (int64_t index = 0; index < norm->chunks; index++) {
        const float *table = table_of(call, sample, index);
        double count = (double)find_chunk(norm, index, 1).count;

        for (int64_t i = first; i < end; i++) {
            double offset = table[CENTRE * norm->row + i] - origin;
            double own = table[SUM * norm->row + i];

            sum += own + count * offset;
            squares += table[SQUARES * norm->row + i] + offset * (2 * own + count * offset);
        }
    }
    double count = (double)norm->pixels * (double)(end - first);
    double mean = origin + sum / count;
    double variance = (squares - sum * sum / count) / count;
    double factor = 1 / sqrt((variance < 0 ? 0 : variance) + norm->epsilon);
    float *table = table_of(call, sample, norm->chunks);

    for (int64_t i = first; i < end; i++) {
        double outer = parameter(call, INPUT_OUTER_SCALE, i, 1);
        double scale = factor * parameter(call, INPUT_SCALE, i, 1) * outer;
        double bias =
            parameter(call, INPUT_BIAS, i, 0) * outer + parameter(call, INPUT_OUTER_BIAS, i, 0);

        table[CENTRE * norm->row + i] = (float)mean;
        table[SCALE * norm->row + i] = (float)scale;
        table[SHIFT * norm->row + i] = (float)(bias + ((float)mean - mean) * scale);
    }
}

static void join_groups(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct group_norm *norm = call->binding;
    int64_t size = norm->channels / norm->groups;

    (void)thread;
    for (int64_t item = first; item < end; item++) {
        int64_t channel = item % norm->groups * size;

        join_group(call, item / norm->groups, channel, channel + size);
    }
}

static void apply_pixels(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct group_norm *norm = call->binding;
    int64_t input_pitch = channel_pitch(call->inputs[INPUT_X]);
    int64_t pitch = channel_pitch(call->outputs[0]);

    (void)thread;
    for (int64_t item = first; item < end; item++) {
        struct chunk chunk = find_chunk(norm, item, 1);
        const float *from = (const float *)call->inputs[INPUT_X]->data + chunk.start * input_pitch;
        const float *table = table_of(call, chunk.sample, norm->chunks);
        float *to = (float *)call->outputs[0]->data + chunk.start * pitch;

        for (int64_t pixel = 0; pixel < chunk.count; pixel++) {
            for (int64_t i = 0; i < norm->channels; i += LANES) {
                vec distance = vec_load(from + pixel * input_pitch + i) -
                               vec_load(table + CENTRE * norm->row + i);

                vec_store_up_to(to + pixel * pitch + i,
                                vec_fma(distance, vec_load(table + SCALE * norm->row + i),
                                        vec_load(table + SHIFT * norm->row + i)),
                                norm->channels - i);
            }
        }
        if (norm->activation.kind != ACTIVATION_NONE) {
            activate_rows(&norm->activation, to, pitch, to, pitch, chunk.count, norm->channels);
        }
    }
}

static void apply_planes(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct group_norm *norm = call->binding;

    (void)thread;
    for (int64_t item = first; item < end; item++) {
        struct chunk chunk = find_chunk(norm, item, norm->channels);
        const float *from = (const float *)call->inputs[INPUT_X]->data + chunk.start;
        const float *table = table_of(call, chunk.sample, norm->chunks) + chunk.channel;
        float *to = (float *)call->outputs[0]->data + chunk.start;
        vec centre = vec_splat(table[CENTRE * norm->row]);
        vec scale = vec_splat(table[SCALE * norm->row]);
        vec shift = vec_splat(table[SHIFT * norm->row]);

        for (int64_t i = 0; i < chunk.count; i += LANES) {
            vec_store_up_to(to + i, vec_fma(vec_load(from + i) - centre, scale, shift),
                            chunk.count - i);
        }
        if (norm->activation.kind != ACTIVATION_NONE) {
            activate_rows(&norm->activation, to, 0, to, 0, 1, chunk.count);
        }
    }
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct group_norm *norm = call->binding;

    (void)error;
    parallel_for_execute(call, &norm->measure);
    parallel_for_execute(call, &norm->join);
    parallel_for_execute(call, &norm->apply);
    return OPD_OK;
}

/* Few channels leave lanes empty in one layout, and few pixels in the other. */
static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *x = call->region->inputs[INPUT_X];
    int64_t count = value_count(x);
    int64_t run_length =
        call_is_channels_last(call) ? x->shape[1] : count / (x->shape[0] * x->shape[1]);
    int64_t lanes = round_up(run_length, LANES) + (call_is_channels_last(call) ? 0 : 4 * LANES);
    struct activation activation = region_activation(call->region);
    double each = 10 + activation_cost(&activation) * PEAK_FLOPS / 2;

    (void)error;
    memory_bound_estimate(call, each * (double)count * (double)lanes / (double)run_length,
                          estimate);
    estimate->cost += (double)count * sizeof(float) / PEAK_BYTES; /* it reads x twice */
    estimate->flops = 8 * (double)count;
    return OPD_OK;
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_tensor *x = call->inputs[INPUT_X];
    bool by_pixels = call->signature->inputs[0].layout == OPD_LAYOUT_CHANNELS_LAST;
    struct group_norm norm = {
        .activation = region_activation(call->region),
        .epsilon = node_float(call->node, "epsilon", 1e-5F),
        .channels = x->shape[1],
        .groups = node_int(call->node, "num_groups", call->node->inputs[0]->shape[1]),
        .pixels = tensor_count(x) / (x->shape[0] * x->shape[1]),
        .row = round_up(x->shape[1], LANES),
    };

    norm.chunks = divide_up(norm.pixels, by_pixels ? CHUNK_PIXELS : CHUNK_PLANE);
    int64_t items = x->shape[0] * (by_pixels ? 1 : norm.channels) * norm.chunks;
    norm.measure = parallel_for_new(call, items, by_pixels ? measure_pixels : measure_planes);
    norm.join = parallel_for_new(call, x->shape[0] * norm.groups, join_groups);
    norm.apply = parallel_for_new(call, items, by_pixels ? apply_pixels : apply_planes);
    call->workspace_bytes = x->shape[0] * (norm.chunks + 1) * TABLE_ROWS * norm.row * sizeof(float);
    return binding_new(call, &norm, sizeof norm, error);
}

static void claim_spelled_out(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    const opd_value *x = node->inputs[0];
    const opd_value *grouped = node->outputs[0];
    const opd_node *norm = value_sole_consumer(grouped);

    (void)kernel;
    if (!node_is(norm, "InstanceNormalization") || norm->inputs[0] != grouped || x->rank < 2 ||
        value_count(x) == 0 || grouped->shape[0] != x->shape[0] ||
        x->shape[1] % grouped->shape[1] != 0) {
        return;
    }
    const opd_node *nodes[5] = {node, norm, value_sole_consumer(norm->outputs[0])};
    if (!node_is(nodes[2], "Reshape") || !value_same_shape(nodes[2]->outputs[0], x)) {
        return;
    }
    const opd_value *inputs[INPUT_COUNT] = {x, norm->inputs[1], norm->inputs[2]};
    opd_region region = {.size = sizeof region,
                         .nodes = nodes,
                         .node_count = 3,
                         .inputs = inputs,
                         .input_count = INPUT_BIAS + 1,
                         .heaviest = 1};

    offer_with_activation(offer, &region);
    for (size_t i = INPUT_OUTER_SCALE; i < INPUT_COUNT; i++) {
        inputs[i] =
            region_extend(&region, nodes, i == INPUT_OUTER_SCALE ? "Mul" : "Add", OPD_BIT(1));
        if (inputs[i]) {
            region.input_count = i + 1;
            offer_with_activation(offer, &region);
        }
    }
}

static const opd_signature signatures[] = {
    {INPUTS(PIXELS_WITH(OPD_OPERAND_IN_PLACE), DENSE), OUTPUTS(PIXELS)},
    {INPUTS(DENSE_WITH(OPD_OPERAND_IN_PLACE), DENSE), OUTPUTS(DENSE)},
};

/* clang-format off */
#define GROUP_NORM(op, what, claimer) \
    {PARALLEL_KERNEL("group_norm", op), SIGNATURES(signatures), .fuses = op what " [activation]", \
     .claim = (claimer), .supports = supports, .bind = bind, .run = run}
/* clang-format on */

static const opd_kernel kernels[] = {
    GROUP_NORM("InstanceNormalization", "", claim_with_activation),
    GROUP_NORM("GroupNormalization", "", claim_with_activation),
    GROUP_NORM("Reshape", " InstanceNormalization Reshape [Mul] [Add]", claim_spelled_out),
};

DEFINE_TABLE(group_norm, kernels);

/* Softmax and LogSoftmax. An item is a row, or else a vector's worth of neighbouring columns, or of
 * short rows. */
#include "plugins/common/arguments.h"
#include "plugins/simd/norm/reduce_dims.h"
#include "plugins/simd/ukernels/reduce.h"

#define SHORT_ROW 7 /* at most; such rows would leave most lanes empty */

struct softmax {
    struct parallel_for work;
    struct reduce_dims dims;
    bool logarithm;
    int64_t input_pitch;
    int64_t output_pitch;
};

/* Before opset 13 they act on all axes from "axis" on. */
static uint32_t softmax_axes(const opd_node *node)
{
    return node->opset >= 13 ? OPD_BIT(node_axis(node, -1))
                             : OPD_BIT(node->inputs[0]->rank) - OPD_BIT(node_axis(node, 1));
}

static bool has_short_rows(const struct reduce_dims *dims)
{
    return dims->inner == 1 && dims->length <= SHORT_ROW;
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct reduce_dims dims;

    if (!reduce_dims_read(&dims, call, softmax_axes(call->node))) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the axes do not lie together in this layout");
    }
    int64_t lanes = dims.inner > 1 ? round_up(dims.inner, LANES) * dims.length
                                   : round_up(dims.length, LANES) + 2 * LANES;
    double each =
        has_short_rows(&dims) ? (double)(dims.length * (20 + 2 * LANES)) : 20 * (double)lanes;

    memory_bound_estimate(call, each * (double)dims.outer, estimate);
    estimate->flops = 5 * (double)value_count(call->node->inputs[0]);
    return OPD_OK;
}

static void softmax_rows(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct softmax *softmax = call->binding;
    int64_t length = softmax->dims.length;
    int64_t whole = (length - 1) / LANES * LANES;
    bool logarithm = softmax->logarithm;

    (void)thread;
    for (int64_t row = first; row < end; row++) {
        const float *from = (const float *)call->inputs[0]->data + row * softmax->input_pitch;
        float *to = (float *)call->outputs[0]->data + row * softmax->output_pitch;
        float largest = reduce_row(REDUCE_MAX, from, length);

        /* The last vector stays in a register: loading it after a partial store would stall. */
        vec last = vec_load(from + whole) - largest;
        vec last_power = vec_first(vec_exp_negative(last), length - whole, vec_zero());
        vec sum = last_power;

        for (int64_t i = 0; i < whole; i += LANES) {
            vec shifted = vec_load(from + i) - largest;
            vec power = vec_exp_negative(shifted);

            vec_store(to + i, logarithm ? shifted : power);
            sum += power;
        }
        float total = reduce_lanes(REDUCE_SUM, sum);
        vec scale = vec_splat(logarithm ? 1 : 1 / total);
        vec shift = vec_splat(logarithm ? -logf(total) : 0);

        for (int64_t i = 0; i < whole; i += LANES) {
            vec_store(to + i, vec_fma(vec_load(to + i), scale, shift));
        }
        vec_store_up_to(to + whole, vec_fma(logarithm ? last : last_power, scale, shift),
                        length - whole);
    }
}

/* One vector of columns, of which `left` exist, in `size` floats whose rows are `inner` apart. */
INLINE void softmax_strip(bool logarithm, float *to, const float *from, int64_t size, int64_t inner,
                          int64_t left)
{
    vec largest = reduce_start(REDUCE_MAX);
    vec total = vec_zero();

    for (int64_t i = 0; i < size; i += inner) {
        largest = vec_max(largest, vec_load(from + i));
    }
    for (int64_t i = 0; i < size; i += inner) {
        vec shifted = vec_load(from + i) - largest;
        vec power = vec_exp_negative(shifted);

        vec_store_up_to(to + i, logarithm ? shifted : power, left);
        total += power;
    }
    vec scale = logarithm ? vec_splat(1.0F) : 1.0F / total;
    vec shift = logarithm ? -vec_log(total) : vec_zero();

    for (int64_t i = 0; i < size; i += inner) {
        vec_store_up_to(to + i, vec_fma(vec_load(to + i), scale, shift), left);
    }
}

static void softmax_columns(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct softmax *softmax = call->binding;
    int64_t inner = softmax->dims.inner;
    int64_t size = softmax->dims.length * inner;
    int64_t strips = divide_up(inner, LANES);

    (void)thread;
    for (int64_t item = first; item < end; item++) {
        int64_t column = item % strips * LANES;
        const float *from = (const float *)call->inputs[0]->data + item / strips * size + column;
        float *to = (float *)call->outputs[0]->data + item / strips * size + column;

        softmax_strip(softmax->logarithm, to, from, size, inner, inner - column);
    }
}

/* Turns the rows into columns and back. */
static void softmax_short_rows(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct softmax *softmax = call->binding;
    int64_t length = softmax->dims.length;
    float columns[SHORT_ROW * LANES];

    (void)thread;
    for (int64_t row = first * LANES; row < end * LANES; row += LANES) {
        const float *from = (const float *)call->inputs[0]->data + row * softmax->input_pitch;
        float *to = (float *)call->outputs[0]->data + row * softmax->output_pitch;
        int64_t count = least(LANES, softmax->dims.outer - row);

        for (int64_t i = 0; i < length; i++) {
            vec column = vec_zero();

            UNROLL
            for (int lane = 0; lane < LANES; lane++) {
                column[lane] = from[least(lane, count - 1) * softmax->input_pitch + i];
            }
            vec_store(columns + i * LANES, column);
        }
        softmax_strip(softmax->logarithm, columns, columns, length * LANES, LANES, LANES);
        for (int64_t i = 0; i < length; i++) {
            for (int64_t lane = 0; lane < count; lane++) {
                to[lane * softmax->output_pitch + i] = columns[i * LANES + lane];
            }
        }
    }
}

static opd_status bind(opd_call *call, opd_error *error)
{
    struct softmax softmax = {.logarithm = node_is(call->node, "LogSoftmax")};
    const struct reduce_dims *dims = &softmax.dims;

    reduce_dims_read(&softmax.dims, call, softmax_axes(call->node));
    softmax.input_pitch = reduce_dims_pitch(dims, call, call->inputs[0]);
    softmax.output_pitch = reduce_dims_pitch(dims, call, call->outputs[0]);
    if (has_short_rows(dims)) {
        softmax.work = parallel_for_new(call, divide_up(dims->outer, LANES), softmax_short_rows);
    } else {
        softmax.work = parallel_for_new(call, dims->outer * divide_up(dims->inner, LANES),
                                        dims->inner > 1 ? softmax_columns : softmax_rows);
    }
    return binding_new(call, &softmax, sizeof softmax, error);
}

static const opd_signature signatures[] = {
    REDUCE_SIGNATURES,
    CHANNEL_REDUCE_SIGNATURE,
    {INPUTS(DENSE_PIXELS), OUTPUTS(DENSE_PIXELS)},
};

/* clang-format off */
#define SOFTMAX(op) \
    {PARALLEL_KERNEL("softmax", op), SIGNATURES(signatures), .supports = supports, .bind = bind, \
     .run = parallel_for_run}
/* clang-format on */

static const opd_kernel kernels[] = {SOFTMAX("Softmax"), SOFTMAX("LogSoftmax")};

DEFINE_TABLE(softmax, kernels);

/* LRN, the normalisation across channels of the first AlexNet and GoogLeNet. An item is a pixel. */
#include "plugins/simd/core/parallel_for.h"

struct lrn {
    struct parallel_for work;
    int64_t before; /* channels in a window, before its own and in all */
    int64_t size;
    float alpha; /* divided by the size */
    float beta;
    float bias;
    int64_t squares_bytes; /* of one thread */
};

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_node *node = call->node;
    int64_t channels = node->inputs[0]->shape[1];
    double size = (double)least(node_int(node, "size", 1), 2 * channels);
    double count = (double)value_count(node->inputs[0]);

    if (!(node_float(node, "bias", 1) > 0 && node_float(node, "alpha", 0) >= 0)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the base of the power may not be positive");
    }
    memory_bound_estimate(
        call, count * (size + 45) * (double)round_up(channels, LANES) / (double)channels, estimate);
    estimate->flops = count * (2 * size + 4);
    return OPD_OK;
}

static void normalize_pixels(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct lrn *lrn = call->binding;
    int64_t channels = call->inputs[0]->shape[1];
    float *squares = (float *)((char *)call->workspace + thread * lrn->squares_bytes);

    memset(squares, 0, lrn->squares_bytes);
    for (int64_t pixel = first; pixel < end; pixel++) {
        const float *from =
            (const float *)call->inputs[0]->data + pixel * channel_pitch(call->inputs[0]);
        float *to = (float *)call->outputs[0]->data + pixel * channel_pitch(call->outputs[0]);

        for (int64_t i = 0; i < channels; i += LANES) {
            vec x = vec_load_up_to(from + i, channels - i);

            vec_store(squares + lrn->before + i, x * x);
        }
        for (int64_t i = 0; i < channels; i += LANES) {
            vec sum = vec_zero();

            for (int64_t tap = 0; tap < lrn->size; tap++) {
                sum += vec_load(squares + i + tap);
            }
            vec base = vec_fma(sum, vec_splat(lrn->alpha), vec_splat(lrn->bias));

            vec_store_up_to(to + i, vec_load(from + i) * vec_exp(vec_log(base) * -lrn->beta),
                            channels - i);
        }
    }
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_node *node = call->node;
    int64_t channels = call->inputs[0]->shape[1];
    int64_t size = node_int(node, "size", 1);
    struct lrn lrn = {
        .work = parallel_for_new(call, tensor_count(call->inputs[0]) / channels, normalize_pixels),
        .before = least((size - 1) / 2, channels),
        .alpha = node_float(node, "alpha", 1e-4F) / (float)size,
        .beta = node_float(node, "beta", 0.75F),
        .bias = node_float(node, "bias", 1),
    };

    lrn.size = lrn.before + 1 + least(size / 2, channels);
    lrn.squares_bytes = aligned_bytes(lrn.size + channels + LANES, sizeof(float));
    call->workspace_bytes = lrn.work.threads * lrn.squares_bytes;
    return binding_new(call, &lrn, sizeof lrn, error);
}

static const opd_signature signatures[] = {
    {INPUTS(PIXELS_WITH(OPD_OPERAND_IN_PLACE)), OUTPUTS(PIXELS)},
};

static const opd_kernel kernels[] = {
    {
        PARALLEL_KERNEL("lrn", "LRN"),
        SIGNATURES(signatures),
        .supports = supports,
        .bind = bind,
        .run = parallel_for_run,
    },
};

DEFINE_TABLE(lrn, kernels);

/* DynamicQuantizeLinear. One pass finds the range of each item's elements, and another rounds them.
 */
#include "plugins/simd/core/parallel_for.h"
#include "plugins/simd/int8/kernel.h"

#define ITEM 8192 /* elements */

struct dynamic {
    struct parallel_for measure;
    struct parallel_for round;
};

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    double count = (double)value_count(call->node->inputs[0]);

    (void)error;
    return int8_memory_bound_estimate(call, int8_vector_cost(int8_level(call->host), count, 16),
                                      estimate);
}

static void measure_items(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const opd_tensor *x = call->inputs[0];
    float *range = (float *)((char *)call->workspace + thread * OPD_ALIGNMENT);

    int8_level(call->host)
        ->rows->extend_range(range, (const float *)x->data + first * ITEM,
                             least(end * ITEM, tensor_count(x)) - first * ITEM);
}

static void round_items(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    struct quantization quantization = {*(const float *)call->outputs[1]->data,
                                        *(const uint8_t *)call->outputs[2]->data};
    struct int8_pointwise_args args = {
        .operands = {int8_rows_at(int8_rows_of(call->inputs[0], 0, quantization), 0, first * ITEM)},
        .output = int8_rows_at(int8_rows_of(call->outputs[0], 0, quantization), 0, first * ITEM),
        .low = -INFINITY,
        .high = INFINITY,
    };

    (void)thread;
    int8_level(call->host)
        ->rows->pointwise(&args, 1,
                          least(end * ITEM, tensor_count(call->inputs[0])) - first * ITEM);
}

static opd_status bind(opd_call *call, opd_error *error)
{
    int64_t items = most(1, divide_up(tensor_count(call->inputs[0]), ITEM));
    struct dynamic dynamic = {parallel_for_new(call, items, measure_items),
                              parallel_for_new(call, items, round_items)};

    call->workspace_bytes = dynamic.measure.threads * OPD_ALIGNMENT;
    return binding_new(call, &dynamic, sizeof dynamic, error);
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct dynamic *dynamic = call->binding;
    int64_t floats = dynamic->measure.threads * OPD_ALIGNMENT / (int64_t)sizeof(float);
    float range[2] = {0, 0};

    (void)error;
    memset(call->workspace, 0, floats * sizeof(float));
    parallel_for_execute(call, &dynamic->measure);
    int8_level(call->host)->rows->extend_range(range, call->workspace, floats);

    float scale = range[1] > range[0] ? (range[1] - range[0]) / UINT8_MAX : 1;

    *(float *)call->outputs[1]->data = scale;
    *(uint8_t *)call->outputs[2]->data = quantize((struct quantization){scale, 0}, -range[0]);
    parallel_for_execute(call, &dynamic->round);
    return OPD_OK;
}

#define SIGNATURE(how)                                                                             \
    {                                                                                              \
        INPUTS(FLOATS(.layout = (how))),                                                           \
            OUTPUTS({QUANTIZED_ELEMENTS, .layout = (how)}, {QUANTIZED_PARAMETER})                  \
    }

static const opd_signature signatures[] = {
    SIGNATURE(OPD_LAYOUT_CONTIGUOUS),
    SIGNATURE(OPD_LAYOUT_CHANNELS_LAST),
};

static const opd_kernel kernels[] = {
    {
        PARALLEL_KERNEL("dynamic_int8", "DynamicQuantizeLinear"),
        SIGNATURES(signatures),
        .supports = supports,
        .bind = bind,
        .run = run,
    },
};

DEFINE_TABLE(int8_dynamic, kernels);

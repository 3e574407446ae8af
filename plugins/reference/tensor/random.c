/* Random numbers. Each is a function of the run's key and of its place in row-major order, so the
 * kernels keep no state, and a seed gives the same numbers in any layout and on any threads. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

#include <stdlib.h>

struct draw {
    const opd_tensor *output;
    bool normal;
    uint64_t key;
    double offset;
    double scale;
};

static opd_status infer_random(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_attribute *dtype = node_attribute(node, "dtype");

    value_set_like(outputs[0], node->inputs[0]);
    if (dtype) {
        TRY(dtype_from_onnx(dtype->ints[0], &outputs[0]->dtype, error));
    }
    return dtype_is_float(outputs[0]->dtype)
               ? OPD_OK
               : INVALID(error, "its output would be %s; expected floats",
                         opd_dtype_name(outputs[0]->dtype));
}

/* The number with this index of the generator SplitMix64. */
static uint64_t random_bits(uint64_t key, uint64_t index)
{
    uint64_t bits = key + (index + 1) * UINT64_C(0x9e3779b97f4a7c15);

    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

/* A uniform number has 24 bits, so that float32 never rounds it up to 1. A normal one comes from
 * the Box-Muller transform. */
static double standard_number(uint64_t bits, bool normal)
{
    double uniform = (double)(bits >> 40) * 0x1p-24;
    double positive = (double)((bits << 24 >> 24) + 1) * 0x1p-40;

    return normal ? sqrt(-2 * log(positive)) * cos(2 * M_PI * uniform) : uniform;
}

static void draw_range(void *context, int64_t begin, int64_t end, size_t thread)
{
    const struct draw *draw = context;
    const opd_tensor *output = draw->output;
    int64_t index[OPD_MAX_RANK] = {0};

    (void)thread;
    index_from_position(output->rank, output->shape, begin, index);
    for (int64_t i = begin; i < end; i++) {
        double number = standard_number(random_bits(draw->key, (uint64_t)i), draw->normal);

        tensor_set(output, tensor_offset(output, index), draw->offset + draw->scale * number);
        (void)index_next(output->rank, output->shape, index);
    }
}

static opd_status run_random(const opd_call *call, opd_error *error)
{
    const opd_node *node = call->node;
    const opd_attribute *seed = node_attribute(node, "seed");
    struct draw draw = {call->outputs[0], .normal = node_is(node, "RandomNormalLike")};

    (void)error;
    if (seed) {
        memcpy(&draw.key, seed->floats, sizeof *seed->floats);
    } else {
        arc4random_buf(&draw.key, sizeof draw.key);
    }
    draw.offset = node_float(node, draw.normal ? "mean" : "low", 0);
    draw.scale =
        draw.normal ? node_float(node, "scale", 1) : node_float(node, "high", 1) - draw.offset;
    parallel_for(call->host, tensor_count(draw.output), 3 * COST_OF_FUNCTION, draw_range, &draw);
    return OPD_OK;
}

static const opd_operator operators[] = {
    {OPERATOR("RandomNormalLike", 1, 0), ARITY(1, 1, 1, 1),
     ATTRIBUTES(INT("dtype"), FLOAT("mean"), FLOAT("scale"), FLOAT("seed")), .infer = infer_random},
    {OPERATOR("RandomUniformLike", 1, 0), ARITY(1, 1, 1, 1),
     ATTRIBUTES(INT("dtype"), FLOAT("low"), FLOAT("high"), FLOAT("seed")), .infer = infer_random},
};

static const opd_kernel kernels[] = {
    {KERNEL("RandomNormalLike", strided_any), THREADED, .supports = supports_any,
     .run = run_random},
    {KERNEL("RandomUniformLike", strided_any), THREADED, .supports = supports_any,
     .run = run_random},
};

const opd_table random_table = TABLE(operators, kernels);

/* ConstantOfShape, where its shape is known only as the model runs. */
#include "plugins/simd/core/parallel_for.h"

#define BLOCK 256 /* bytes; an item */

static void fill_blocks(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const opd_attribute *value = node_attribute(call->node, "value");
    const opd_tensor *output = call->outputs[0];
    int64_t size = (int64_t)opd_dtype_size(output->dtype);
    int64_t bytes = least(end * BLOCK, tensor_count(output) * size) - first * BLOCK;
    char *to = (char *)output->data + first * BLOCK;
    char block[BLOCK] = {0};

    (void)thread;
    for (int64_t i = 0; value && i < least(BLOCK, bytes); i += size) {
        memcpy(block + i, value->tensor->data, (size_t)size);
    }
    for (; bytes > BLOCK; bytes -= BLOCK, to += BLOCK) {
        memcpy(to, block, BLOCK);
    }
    memcpy(to, block, (size_t)bytes);
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    (void)error;
    return memory_bound_estimate(call, 0, estimate);
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_tensor *output = call->outputs[0];
    int64_t bytes = tensor_count(output) * (int64_t)opd_dtype_size(output->dtype);
    struct parallel_for work = parallel_for_new(call, divide_up(bytes, BLOCK), fill_blocks);

    return binding_new(call, &work, sizeof work, error);
}

static const opd_signature signatures[] = {
    {INPUTS(ANY_VIEW), OUTPUTS({.dtypes = OPD_ALL_DTYPES, .layout = OPD_LAYOUT_SHARED})},
};

static const opd_kernel kernels[] = {
    {PARALLEL_KERNEL("fill", "ConstantOfShape"), SIGNATURES(signatures), .supports = supports,
     .bind = bind, .run = parallel_for_run},
};

DEFINE_TABLE(fill, kernels);

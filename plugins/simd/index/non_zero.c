/* NonZero, which passes over zeros a block at a time, since masks are mostly zeros. */
#include "plugins/simd/core/parallel_for.h"

#define BLOCK 32           /* bytes; no more than OPD_PADDING */
#define CHECKPOINT 1048576 /* elements between two */

struct scan {
    const opd_tensor *input;
    const opd_tensor *output;
    int64_t found;
    int64_t row_end;             /* the position after the row of the last one found */
    int64_t index[OPD_MAX_RANK]; /* of that row */
};

INLINE void record(struct scan *scan, int64_t position)
{
    const opd_tensor *input = scan->input;
    int last = (int)most(input->rank - 1, 0);
    int64_t width = input->rank > 0 ? input->shape[last] : 1;
    int64_t *to = (int64_t *)scan->output->data + scan->found++ * scan->output->strides[1];

    if (position >= scan->row_end) {
        int64_t row = position / width;

        scan->row_end = (row + 1) * width;
        for (int axis = last; axis-- > 0; row /= input->shape[axis]) {
            scan->index[axis] = row % input->shape[axis];
        }
    }
    scan->index[last] = position - (scan->row_end - width);
    for (int axis = 0; axis <= last; axis++) {
        to[axis * scan->output->strides[0]] = scan->index[axis];
    }
}

/* `mask` leaves out a float's sign. */
INLINE void scan_range(struct scan *scan, int64_t size, uint32_t mask, int64_t first, int64_t end)
{
    const char *data = scan->input->data;

    for (; first < end; first += BLOCK / size) {
        uint64_t words[BLOCK / sizeof(uint64_t)];

        memcpy(words, data + first * size, sizeof words);
        if (!(words[0] | words[1] | words[2] | words[3])) {
            continue;
        }
        for (int64_t i = first; i < least(first + BLOCK / size, end); i++) {
            if (size == 1   ? data[i] != 0
                : size == 4 ? (((const uint32_t *)data)[i] & mask) != 0
                            : ((const uint64_t *)data)[i] != 0) {
                record(scan, i);
            }
        }
    }
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const opd_tensor *input = call->inputs[0];
    struct scan scan = {.input = input, .output = call->outputs[0]};
    size_t size = opd_dtype_size(input->dtype);
    int64_t count = tensor_count(input);

    (void)error;
    for (int64_t i = 0; i < count && call->host->checkpoint(call->host); i += CHECKPOINT) {
        int64_t end = least(i + CHECKPOINT, count);

        if (size == 1) {
            scan_range(&scan, 1, 0, i, end);
        } else if (size == 4) {
            scan_range(&scan, 4, input->dtype == OPD_FLOAT32 ? INT32_MAX : UINT32_MAX, i, end);
        } else {
            scan_range(&scan, 8, 0, i, end);
        }
    }
    call->outputs[0]->shape[1] = scan.found;
    return OPD_OK;
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    (void)error;
    return memory_bound_estimate(call, 0, estimate);
}

static const opd_signature signatures[] = {
    {INPUTS({.dtypes = OPD_BIT(OPD_BOOL) | OPD_BIT(OPD_UINT8) | OPD_BIT(OPD_INT32) |
                       OPD_BIT(OPD_INT64) | OPD_BIT(OPD_FLOAT32)}),
     OUTPUTS({.dtypes = OPD_BIT(OPD_INT64), .density = OPD_STRIDED})},
};

static const opd_kernel kernels[] = {
    {PACKING_KERNEL, .name = "sparse", .op = "NonZero", SIGNATURES(signatures),
     .supports = supports, .run = run},
};

DEFINE_TABLE(non_zero, kernels);

/* TopK. Elements that beat the k-th best so far are collected, and whenever there are twice k of
 * them they are sorted and cut back, so most elements cost one comparison. */
#include "plugins/common/arguments.h"
#include "plugins/simd/core/loops.h"
#include "plugins/simd/core/parallel_for.h"
#include "plugins/simd/index/sort.h"

#define LEAST_ROOM 16
#define CHECKPOINT 262144 /* elements between two */

enum {
    INPUT,
    VALUES,
    PLACES,
};

struct top_k {
    struct parallel_for work;
    struct loops loops; /* over the other axes */
    struct loop along;
    int64_t k;
    int64_t room;
    uint32_t flip; /* turns the order of the keys round */
};

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *input = call->node->inputs[0];

    if (input->shape[node_axis(call->node, -1)] > UINT32_MAX) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "the axis is too long");
    }
    estimate->flops = (double)value_count(input);
    estimate->cost = 200 + estimate->flops + 4 * (double)value_count(call->node->outputs[0]);
    return OPD_OK;
}

/* Leaves the best k at the start of `items`, in order. False if the run was cancelled. */
static bool select_best(const opd_host *host, const struct top_k *top, const float *from,
                        struct ranked *items)
{
    const struct loop along = top->along;
    const uint32_t flip = top->flip;
    int64_t bound = INT64_MAX;
    int64_t count = 0;

    for (int64_t first = 0; first < along.size; first += CHECKPOINT) {
        if (first > 0 && !host->checkpoint(host)) {
            return false;
        }
        for (int64_t i = first; i < least(first + CHECKPOINT, along.size); i++) {
            uint32_t key = descending_key(from[i * along.strides[INPUT]]) ^ flip;

            if (key >= bound) {
                continue;
            }
            if (count == top->room) {
                sort_ranked(host, items, items + top->room, count);
                count = top->k;
                bound = items[count - 1].key;
            }
            items[count++] = (struct ranked){key, (uint32_t)i};
        }
    }
    sort_ranked(host, items, items + top->room, count);
    return true;
}

static void run_rows(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct top_k *top = call->binding;
    const int64_t *strides = top->along.strides;
    struct ranked *items = (struct ranked *)call->workspace + thread * 2 * top->room;

    for (int64_t row = first; row < end; row++) {
        int64_t offsets[LOOPS_TENSORS];

        loops_locate(&top->loops, 0, row, offsets);

        const float *from = (const float *)call->inputs[0]->data + offsets[INPUT];
        float *values = (float *)call->outputs[0]->data + offsets[VALUES];
        int64_t *places = (int64_t *)call->outputs[1]->data + offsets[PLACES];

        if (!select_best(call->host, top, from, items)) {
            return;
        }
        for (int64_t i = 0; i < top->k; i++) {
            values[i * strides[VALUES]] = from[items[i].place * strides[INPUT]];
            places[i * strides[PLACES]] = items[i].place;
        }
    }
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_tensor *input = call->inputs[0];
    int along = node_axis(call->node, -1);
    struct top_k top = {.k = call->outputs[0]->shape[along],
                        .flip = node_int(call->node, "largest", 1) ? 0 : UINT32_MAX};

    for (int axis = 0; axis < input->rank; axis++) {
        struct loop loop = {input->shape[axis],
                            {input->strides[axis], call->outputs[0]->strides[axis],
                             call->outputs[1]->strides[axis]}};

        if (axis == along) {
            top.along = loop;
        } else {
            loops_add(&top.loops, loop);
        }
    }
    loops_finish(&top.loops);
    top.room = least(most(2 * top.k, LEAST_ROOM), top.along.size);
    top.work = parallel_for_new(call, loops_iterations(&top.loops, 0), run_rows);
    call->workspace_bytes = (size_t)(top.work.threads * 2 * top.room) * sizeof(struct ranked);
    return binding_new(call, &top, sizeof top, error);
}

static const opd_signature signatures[] = {
    {INPUTS(FLOATS(.density = OPD_STRIDED), ANY_VIEW),
     OUTPUTS(FLOATS(.density = OPD_STRIDED),
             {.dtypes = OPD_BIT(OPD_INT64), .density = OPD_STRIDED})},
};

static const opd_kernel kernels[] = {
    {PARALLEL_KERNEL("radix", "TopK"), SIGNATURES(signatures), .supports = supports, .bind = bind,
     .run = parallel_for_run},
};

DEFINE_TABLE(top_k, kernels);

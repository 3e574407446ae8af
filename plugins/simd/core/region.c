#include "plugins/simd/sweep.h"

#include "plugins/common/arguments.h"
#include "plugins/simd/shares.h"

#define CALL_COST 200.0
#define PIECES_PER_THREAD 8 /* so that threads finish close together */
#define CACHED_SHARE 0.9    /* of the nominal cost, since the operands are often still in L2 */

static double floats_in(const opd_value *value)
{
    return value ? (double)value_count(value) * (double)opd_dtype_size(value->dtype) / 4 : 0;
}

opd_status sweep_estimate(const opd_call *call, double operations, opd_estimate *estimate)
{
    double floats = floats_in(region_output(call->region));

    for (size_t i = 0; i < call->region->input_count; i++) {
        floats += floats_in(call->region->inputs[i]);
    }
    if (call->signature->inputs[0].held == OPD_BIT(OPD_BFLOAT16)) {
        floats /= 2;
    }
    estimate->flops = operations;
    estimate->cost = CALL_COST + CACHED_SHARE * overlapped(2 * operations / PEAK_FLOPS, floats);
    return OPD_OK;
}

struct sweep sweep_new(const opd_call *call, int64_t items, sweep_task *task)
{
    opd_estimate estimate = {0};

    (void)call->kernel->supports(call, &estimate, NULL);
    return (struct sweep){task, items, least(items, shares_threads(call->host, estimate.cost))};
}

opd_status sweep_bind(opd_call *call, const void *binding, size_t size, size_t extra,
                      opd_error *error)
{
    call->binding = call->host->allocate(call->host, size + extra);
    if (!call->binding) {
        return OPD_FAIL(error, OPD_OVERLOADED, "there is too little memory for a kernel's tables");
    }
    memcpy(call->binding, binding, size);
    return OPD_OK;
}

struct job {
    const opd_call *call;
    const struct sweep *sweep;
    int64_t pieces;
};

static void run_share(const void *context, struct share *share)
{
    const struct job *job = context;
    int64_t items = job->sweep->items;

    for (int64_t piece; share_take(share, &piece);) {
        job->sweep->task(job->call, part_start(items, job->pieces, piece),
                         part_start(items, job->pieces, piece + 1), share->thread);
    }
}

void sweep_over(const opd_call *call, const struct sweep *sweep)
{
    int64_t wanted = sweep->threads > 1 ? sweep->threads * PIECES_PER_THREAD : 1;
    struct job job = {call, sweep, least(sweep->items, wanted)};

    shares_run(call->host, sweep->threads, job.pieces, run_share, &job);
}

opd_status sweep_run(const opd_call *call, opd_error *error)
{
    (void)error;
    sweep_over(call, call->binding);
    return OPD_OK;
}

/* A tail's regions have their own list of inputs, which is too short for a normalisation. */
struct relay {
    opd_offer offer;
    opd_offer *host;
    const opd_region *head;
};

static void restore_inputs(opd_offer *offer, const opd_region *region)
{
    const struct relay *relay = (const struct relay *)offer;
    opd_region whole = *region;

    whole.inputs = relay->head->inputs;
    whole.input_count = relay->head->input_count;
    relay->host->take(relay->host, &whole);
}

void offer_with_activation(opd_offer *offer, const opd_region *head)
{
    struct relay relay = {{restore_inputs}, offer, head};
    opd_region bare = *head;

    bare.input_count = 1;
    tail_offer_region(&relay.offer, &bare, 0, ACTIVATION_ALL);
}

void claim_with_activation(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    (void)kernel;
    offer_with_activation(offer, &(opd_region){
                                     .size = sizeof(opd_region),
                                     .nodes = &node,
                                     .node_count = 1,
                                     .inputs = node->inputs,
                                     .input_count = node->input_count,
                                 });
}

const opd_value *region_extend(opd_region *region, const opd_node **nodes, const char *op,
                               uint32_t axes)
{
    const opd_value *result = region_output(region);
    const opd_node *next = value_sole_consumer(result);

    if (!node_is(next, op) || legacy_broadcast_shift(next) != 0 ||
        !lies_along(other_input(next, result), result, axes)) {
        return NULL;
    }
    nodes[region->node_count++] = next;
    return other_input(next, result);
}

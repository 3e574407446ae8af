#include "plugins/simd/core/parallel_for.h"

#include "plugins/simd/core/partition.h"

#define CALL_COST 200.0
#define PIECES_PER_THREAD 8 /* so that threads finish close together */
#define CACHED_FRACTION 0.9 /* of the nominal cost, since the operands are often still in L2 */

static double floats_in(const opd_value *value)
{
    return value ? (double)value_count(value) * (double)opd_dtype_size(value->dtype) / 4 : 0;
}

opd_status memory_bound_estimate(const opd_call *call, double operations, opd_estimate *estimate)
{
    double floats = floats_in(region_output(call->region));

    for (size_t i = 0; i < call->region->input_count; i++) {
        floats += floats_in(call->region->inputs[i]);
    }
    if (call->signature->inputs[0].held == OPD_BIT(OPD_BFLOAT16)) {
        floats /= 2;
    }
    estimate->flops = operations;
    estimate->cost = CALL_COST + CACHED_FRACTION * overlapped(2 * operations / PEAK_FLOPS, floats);
    return OPD_OK;
}

struct parallel_for parallel_for_new(const opd_call *call, int64_t items, parallel_for_task *task)
{
    opd_estimate estimate = {0};

    (void)call->kernel->supports(call, &estimate, NULL);
    int64_t threads = least(items, partition_threads(call->host, estimate.cost));
    int64_t pieces =
        most(threads > 1 ? threads * PIECES_PER_THREAD : 1, partition_least_items(estimate.cost));

    return (struct parallel_for){task, items, threads, least(items, pieces)};
}

opd_status parallel_for_bind(opd_call *call, const void *binding, size_t size, size_t extra,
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
    const struct parallel_for *work;
};

static void run_partition(const void *context, struct partition *partition)
{
    const struct job *job = context;
    int64_t items = job->work->items;
    int64_t pieces = job->work->pieces;

    for (int64_t piece; partition_take(partition, &piece);) {
        job->work->task(job->call, part_start(items, pieces, piece),
                        part_start(items, pieces, piece + 1), partition->thread);
    }
}

void parallel_for_execute(const opd_call *call, const struct parallel_for *work)
{
    partition_run(call->host, work->threads, work->pieces, run_partition,
                  &(struct job){call, work});
}

opd_status parallel_for_run(const opd_call *call, opd_error *error)
{
    (void)error;
    parallel_for_execute(call, call->binding);
    return OPD_OK;
}

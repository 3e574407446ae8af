/* The parallel loop of the memory-bound kernels. Each cuts its work into items that do not depend
 * on each other or on the number of threads, and gives a task that computes a range of them. */
#ifndef SIMD_CORE_PARALLEL_FOR_H
#define SIMD_CORE_PARALLEL_FOR_H

#include "plugins/simd/core/kernel.h"
#include "plugins/simd/core/region.h"

/* `thread` is below parallel_for.threads, to select a part of the workspace. */
typedef void parallel_for_task(const opd_call *call, int64_t first, int64_t end, int64_t thread);

/* The first member of a binding. */
struct parallel_for {
    parallel_for_task *task;
    int64_t items;
    int64_t threads;
    int64_t pieces; /* ranges of items */
};

#define PARALLEL_KERNEL(kernel_name, op_name)                                                      \
    PACKING_KERNEL, .name = (kernel_name), .op = (op_name), .flags = OPD_KERNEL_THREADED

/* For a call that reads and writes each of its operands once, and does `operations` on single
 * floats, of which a vector instruction does LANES. */
#define memory_bound_estimate BASE(memory_bound_estimate)
opd_status memory_bound_estimate(const opd_call *call, double operations, opd_estimate *estimate);

/* For bind. It takes the number of threads from the kernel's estimate. */
#define parallel_for_new BASE(parallel_for_new)
struct parallel_for parallel_for_new(const opd_call *call, int64_t items, parallel_for_task *task);

/* Sets call->binding to `size` bytes from `binding`, followed by room for `extra` more. */
#define parallel_for_bind BASE(parallel_for_bind)
opd_status parallel_for_bind(opd_call *call, const void *binding, size_t size, size_t extra,
                             opd_error *error);

#define parallel_for_execute BASE(parallel_for_execute)
void parallel_for_execute(const opd_call *call, const struct parallel_for *work);

/* An opd_kernel.run for a binding with just one parallel loop. */
#define parallel_for_run BASE(parallel_for_run)
opd_status parallel_for_run(const opd_call *call, opd_error *error);

#endif

#include "plugins/simd/core/partition.h"

#include <stdatomic.h>

#define MAX_THREADS 128
#define LEAST_COST 3000.0 /* nanoseconds that pay for a thread's start and its cache misses */

/* Whoever lowers `left` from above zero owns one item: the owner its next, another thread the last.
 */
struct range {
    _Alignas(OPD_ALIGNMENT) atomic_int_fast64_t left;
    atomic_int_fast64_t end;
};

struct ranges {
    const opd_host *host;
    partition_task *task;
    const void *context;
    int64_t threads;
    int64_t items;
    struct range of[MAX_THREADS];
};

int64_t partition_threads(const opd_host *host, double cost)
{
    int64_t threads = least(host->threads, MAX_THREADS);

    return cost < LEAST_COST * (double)threads ? most(1, (int64_t)(cost / LEAST_COST)) : threads;
}

static void start(void *context, size_t index)
{
    struct ranges *ranges = context;
    int64_t thread = (int64_t)index;
    struct partition partition = {ranges, thread,
                                  part_start(ranges->items, ranges->threads, thread), thread};

    ranges->task(ranges->context, &partition);
}

void partition_run(const opd_host *host, int64_t threads, int64_t items, partition_task *task,
                   const void *context)
{
    struct ranges ranges;

    ranges.host = host;
    ranges.task = task;
    ranges.context = context;
    ranges.threads = least(threads, items);
    ranges.items = items;
    for (int64_t thread = 0; thread < ranges.threads; thread++) {
        int64_t end = part_start(items, ranges.threads, thread + 1);

        atomic_init(&ranges.of[thread].left, end - part_start(items, ranges.threads, thread));
        atomic_init(&ranges.of[thread].end, end);
    }
    host->parallel(host, (size_t)ranges.threads, start, &ranges);
}

bool partition_take(struct partition *partition, int64_t *item)
{
    const opd_host *host = partition->ranges->host;

    if (!host->checkpoint(host)) {
        return false;
    }
    do {
        struct range *range = &partition->ranges->of[partition->victim];

        if (atomic_load_explicit(&range->left, memory_order_relaxed) > 0 &&
            atomic_fetch_sub_explicit(&range->left, 1, memory_order_relaxed) > 0) {
            *item = partition->victim == partition->thread
                        ? partition->next++
                        : atomic_fetch_sub_explicit(&range->end, 1, memory_order_relaxed) - 1;
            return true;
        }
        partition->victim = (partition->victim + 1) % partition->ranges->threads;
    } while (partition->victim != partition->thread);
    return false;
}

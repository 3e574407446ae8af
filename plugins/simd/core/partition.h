/* Partitions items of work among the host's threads. Each thread takes its own range of items
 * first, so that it meets the rows it wrote in the layer before, and then steals from the ends of
 * the others' ranges. */
#ifndef SIMD_CORE_PARTITION_H
#define SIMD_CORE_PARTITION_H

#include "plugins/simd/isa/index_math.h"
#include "plugins/simd/isa/vector.h"

#include <opd/plugin.h>

/* One thread's place in the partition. */
struct partition {
    struct ranges *ranges;
    int64_t thread; /* below partition_threads(), to select a part of the workspace */
    int64_t next;
    int64_t victim;
};

typedef void partition_task(const void *context, struct partition *partition);

/* How many threads are worth waking for work that takes one of them `cost` nanoseconds. */
#define partition_threads BASE(partition_threads)
int64_t partition_threads(const opd_host *host, double cost);

/* The fewest items for work that costs so much, if a run is to pause within a few milliseconds. */
static inline int64_t partition_least_items(double cost)
{
    return 1 + (int64_t)(cost < 1e18 ? cost / 2e6 : 1e12);
}

/* Whether threads that take equal items would idle for at most a sixteenth of the time. */
static inline bool partition_is_even(int64_t items, int64_t threads)
{
    return 16 * items >= 15 * round_up(items, threads);
}

/* Calls `task` once on each of at most `threads` threads. It loops on partition_take(). */
#define partition_run BASE(partition_run)
void partition_run(const opd_host *host, int64_t threads, int64_t items, partition_task *task,
                   const void *context);

/* This is also where a run pauses, and a cancelled one gets no more items. */
#define partition_take BASE(partition_take)
bool partition_take(struct partition *partition, int64_t *item);

#endif

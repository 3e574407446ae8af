#include "plugins/simd/shares.h"

#include <stdatomic.h>

#define MAX_THREADS 128
#define LEAST_COST 3000.0 /* nanoseconds that pay for a thread's start and its cache misses */

/* Whoever lowers `left` from above zero owns one item: the owner its next, a helper the last. */
struct run {
    _Alignas(OPD_ALIGNMENT) atomic_int_fast64_t left;
    atomic_int_fast64_t end;
};

struct runs {
    share_task *task;
    const void *context;
    int64_t threads;
    int64_t items;
    struct run of[MAX_THREADS];
};

int64_t shares_threads(const opd_host *host, double cost)
{
    int64_t threads = least(host->threads, MAX_THREADS);

    return cost < LEAST_COST * (double)threads ? most(1, (int64_t)(cost / LEAST_COST)) : threads;
}

static void start(void *context, size_t index)
{
    struct runs *runs = context;
    int64_t thread = (int64_t)index;
    struct share share = {runs, thread, part_start(runs->items, runs->threads, thread), thread};

    runs->task(runs->context, &share);
}

void shares_run(const opd_host *host, int64_t threads, int64_t items, share_task *task,
                const void *context)
{
    struct runs runs;

    runs.task = task;
    runs.context = context;
    runs.threads = least(threads, items);
    runs.items = items;
    for (int64_t thread = 0; thread < runs.threads; thread++) {
        int64_t end = part_start(items, runs.threads, thread + 1);

        atomic_init(&runs.of[thread].left, end - part_start(items, runs.threads, thread));
        atomic_init(&runs.of[thread].end, end);
    }
    host->parallel(host, (size_t)runs.threads, start, &runs);
}

bool share_take(struct share *share, int64_t *item)
{
    do {
        struct run *run = &share->runs->of[share->victim];

        if (atomic_load_explicit(&run->left, memory_order_relaxed) > 0 &&
            atomic_fetch_sub_explicit(&run->left, 1, memory_order_relaxed) > 0) {
            *item = share->victim == share->thread
                        ? share->next++
                        : atomic_fetch_sub_explicit(&run->end, 1, memory_order_relaxed) - 1;
            return true;
        }
        share->victim = (share->victim + 1) % share->runs->threads;
    } while (share->victim != share->thread);
    return false;
}

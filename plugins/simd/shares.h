/* Shares items of work among the host's threads. Each thread walks its own run of items, so that it
 * meets the rows it wrote in the layer before, and then helps the others from their ends. */
#ifndef SIMD_SHARES_H
#define SIMD_SHARES_H

#include "plugins/simd/arithmetic.h"
#include "plugins/simd/vector.h"

#include <opd/plugin.h>

struct share {
    struct runs *runs;
    int64_t thread; /* below shares_threads(), to select a part of the workspace */
    int64_t next;
    int64_t victim;
};

typedef void share_task(const void *context, struct share *share);

/* How many threads are worth waking for work that takes one of them `cost` nanoseconds. */
#define shares_threads BASE(shares_threads)
int64_t shares_threads(const opd_host *host, double cost);

/* Whether threads that take equal items would idle for at most a sixteenth of the time. */
static inline bool shares_are_even(int64_t items, int64_t threads)
{
    return 16 * items >= 15 * round_up(items, threads);
}

/* Calls `task` once on each of at most `threads` threads. It loops on share_take(). */
#define shares_run BASE(shares_run)
void shares_run(const opd_host *host, int64_t threads, int64_t items, share_task *task,
                const void *context);

#define share_take BASE(share_take)
bool share_take(struct share *share, int64_t *item);

#endif

#include "daemon/worker/idle_trim.h"

#include <malloc.h>
#include <string.h>
#include <sys/mman.h>

#include "daemon/base/clock.h"

/* Shared memory keeps its contents, so this is safe even if a job has just begun. */
static void drop_view(const struct shared_range *range)
{
    if (range->size > 0) {
        (void)madvise(range->data, range->size, MADV_DONTNEED);
    }
}

static void *trim_when_due(void *argument)
{
    struct idle_trim *trim = argument;

    (void)pthread_mutex_lock(&trim->lock);
    while (!trim->stopping) {
        struct timespec due = {trim->due_ns / NS_PER_SECOND, trim->due_ns % NS_PER_SECOND};

        if (trim->due_ns == 0) {
            (void)pthread_cond_wait(&trim->changed, &trim->lock);
        } else if (clock_ns() < trim->due_ns) {
            (void)pthread_cond_clockwait(&trim->changed, &trim->lock, CLOCK_MONOTONIC, &due);
        } else {
            trim->due_ns = 0;
            (void)pthread_mutex_unlock(&trim->lock);
            engine_trim_idle(trim->engine);
            drop_view(&trim->shared->requests);
            drop_view(&trim->shared->replies);
            (void)malloc_trim(0);
            (void)pthread_mutex_lock(&trim->lock);
        }
    }
    (void)pthread_mutex_unlock(&trim->lock);
    return NULL;
}

opd_status idle_trim_start(struct idle_trim *trim, struct engine *engine,
                           const struct shared_ranges *shared, opd_error *error)
{
    *trim = (struct idle_trim){.engine = engine,
                               .shared = shared,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .changed = PTHREAD_COND_INITIALIZER};
    int cause = pthread_create(&trim->thread, NULL, trim_when_due, trim);

    return cause ? OPD_FAIL(error, OPD_UNAVAILABLE, "cannot start a thread: %s", strerror(cause))
                 : OPD_OK;
}

void idle_trim_stop(struct idle_trim *trim)
{
    (void)pthread_mutex_lock(&trim->lock);
    trim->stopping = true;
    (void)pthread_cond_signal(&trim->changed);
    (void)pthread_mutex_unlock(&trim->lock);
    (void)pthread_join(trim->thread, NULL);
}

void idle_trim_postpone(struct idle_trim *trim)
{
    (void)pthread_mutex_lock(&trim->lock);
    if (trim->due_ns == 0) {
        (void)pthread_cond_signal(&trim->changed);
    }
    trim->due_ns = clock_ns() + (int64_t)ENGINE_IDLE_SECONDS * NS_PER_SECOND;
    (void)pthread_mutex_unlock(&trim->lock);
}

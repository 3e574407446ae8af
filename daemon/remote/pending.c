#include "daemon/remote/pending.h"

#include "daemon/base/clock.h"

/* On one of nng's threads. */
static void on_done(void *argument)
{
    struct pending *pending = argument;

    pending->done = true;
    (void)sem_post(pending->bell);
}

bool pending_init(struct pending *pending, sem_t *bell)
{
    *pending = (struct pending){.bell = bell};
    return nng_aio_alloc(&pending->aio, on_done, pending) == 0;
}

void pending_fini(struct pending *pending)
{
    if (pending->aio) {
        nng_aio_stop(pending->aio);
        nng_aio_free(pending->aio);
    }
    pending->aio = NULL;
    (void)atomic_load(&pending->done); /* orders the last callback before whatever frees it */
}

nng_aio *pending_begin(struct pending *pending)
{
    pending->done = false;
    return pending->aio;
}

void pending_receive(struct pending *pending, nng_stream *stream, void *data, size_t size)
{
    (void)nng_aio_set_iov(pending->aio, 1, &(nng_iov){data, size});
    nng_stream_recv(stream, pending_begin(pending));
}

struct timespec clock_after_ms(int64_t ms)
{
    int64_t until_ns = clock_ns() + ms * NS_PER_MS;

    return (struct timespec){until_ns / NS_PER_SECOND, until_ns % NS_PER_SECOND};
}

void bell_wait(sem_t *bell)
{
    struct timespec until = clock_after_ms(TICK_MS);

    (void)sem_clockwait(bell, CLOCK_MONOTONIC, &until);
    while (sem_trywait(bell) == 0) {
    }
}

/* The dialling side of nng's PAIR protocol over ipc, on the libuv loop.
 *
 * nng 1.5 can wait for ever in nng_close() if a message is half read, as one is when its sender has
 * been killed. A worker may be stuck like that, since it can be killed; opd may not. */
#ifndef SERVER_WORKERS_PAIR_H
#define SERVER_WORKERS_PAIR_H

#include <uv.h>

#include "proto/pack.h"

struct pair;

/* None comes from inside one of the calls below, except from pair_drain(). */
struct pair_events {
    void (*message)(void *context, const void *data, size_t size);
    void (*lost)(void *context, const char *fault); /* NULL if the peer has merely gone */
};

/* NULL if out of memory. */
struct pair *pair_new(uv_loop_t *loop, const struct pair_events *events, void *context);

/* No event follows. Takes NULL. */
void pair_close(struct pair *pair);

/* These return a libuv result. Sending takes over the pack, and may come before dialling. */
int pair_dial(struct pair *pair, const char *path);
int pair_send(struct pair *pair, struct pack *pack);

/* Delivers what has arrived and has not been read. */
void pair_drain(struct pair *pair);

#endif

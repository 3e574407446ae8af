/* The way to one worker, for one of its lives, on the libuv loop. proto/channel.h has the messages.
 *
 * A local link is a process that opd runs, and a remote link is a connection to another machine.
 * The supervisor says the same to both. No event comes from inside one of these calls. */
#ifndef SERVER_WORKERS_LINK_H
#define SERVER_WORKERS_LINK_H

#include <msgpack.h>

#include "proto/pack.h"

struct link;

enum link_cause {
    LINK_EXITED,  /* of its own accord */
    LINK_CRASHED, /* by a signal that its own work raised */
    LINK_LOST,    /* killed, cut off, or never reached: not the fault of its work */
};

struct link_end {
    enum link_cause cause;
    bool clean;            /* it exited as link_stop() asks */
    bool killed;           /* what was lost is the process, and not just the way to it */
    const char *how;       /* follows "ended with", as "exit status 1" does */
    const char *complaint; /* why it gave up, in its own words; or NULL */
    const char *plugin;    /* the file that it was loading, or NULL */
};

/* Arguments hold only during the call. */
struct link_events {
    void (*message)(void *context, const msgpack_object *map);

    /* The last event. Nothing touches the shared memory for this link any more, and it frees
     * itself. */
    void (*ended)(void *context, const struct link_end *end);
};

struct link_methods {
    void (*send)(struct link *link, struct pack *pack);
    void (*send_job)(struct link *link, struct pack *pack);
    void (*stop)(struct link *link);
    void (*kill)(struct link *link);
};

/* The first member of each kind of link. */
struct link {
    const struct link_methods *methods;
    const struct link_events *events;
    void *context;
    int pid; /* 0 for a remote one */
};

/* Sends and finishes the pack, now or once the worker listens. A link that cannot be written to
 * ends, so that the answer or `ended` always comes. */
static inline void link_send(struct link *link, struct pack *pack)
{
    link->methods->send(link, pack);
}

/* The same by the quickest way, for a job while no other is unanswered. */
static inline void link_send_job(struct link *link, struct pack *pack)
{
    link->methods->send_job(link, pack);
}

/* Asks a worker that has nothing in hand to part. */
static inline void link_stop(struct link *link)
{
    link->methods->stop(link);
}

/* Ends the link without asking. No message follows. It may be called again until `ended`. */
static inline void link_kill(struct link *link)
{
    link->methods->kill(link);
}

#endif

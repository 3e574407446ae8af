/* The way to one worker, for one of its lives, on the libuv loop. messages.h has what it carries.
 *
 * A local link is a process that its owner runs, and a remote link is a connection to another
 * machine. The owner says the same to both. No event comes from inside one of these calls. */
#ifndef LINK_LINK_H
#define LINK_LINK_H

#include "daemon/link/pair.h"

struct worker_link;

enum link_cause {
    LINK_EXITED,  /* of its own accord */
    LINK_CRASHED, /* by a signal that its own work raised */
    LINK_LOST,    /* killed, cut off, or never reached: not the fault of its work */
};

struct link_end {
    enum link_cause cause;
    bool clean;          /* it exited as link_stop() asks */
    bool killed;         /* what was lost is the process, and not just the way to it */
    int64_t exit_status; /* of the process, if it is known to have ended */
    int64_t signal;      /* likewise */
    char how[sizeof((opd_error *)0)->message]; /* follows "ended with", as "exit status 1" does */
    const char *complaint;                     /* why it gave up, in its own words; or NULL */
    const char *plugin;                        /* the file that it was loading, or NULL */
};

/* The end of a process. `signal` is 0 if it exited. */
void link_end_init(struct link_end *end, int64_t exit_status, int64_t signal);

/* Arguments hold only during the call. */
struct link_events {
    void (*message)(void *context, const struct link_message *message);

    /* The last event. Nothing touches the shared memory for this link any more, and it frees
     * itself. */
    void (*ended)(void *context, const struct link_end *end);
};

struct link_methods {
    void (*send)(struct worker_link *link, struct pack *pack, const struct bytes *payloads,
                 size_t count);
    void (*stop)(struct worker_link *link);
    void (*kill)(struct worker_link *link);
};

/* The first member of each kind of link. */
struct worker_link {
    const struct link_methods *methods;
    const struct link_events *events;
    void *context;
    struct pair *pair;
    int pid;            /* 0 for a remote one */
    bool shares_memory; /* or else its payloads are inline */
    bool leaving;       /* it ends once its jobs are answered, and takes no more */
};

/* Sends and finishes the pack, now or once the worker listens. A link that cannot be written to
 * ends, so that the answer or `ended` always comes. */
static inline void link_send(struct worker_link *link, struct pack *pack)
{
    link->methods->send(link, pack, NULL, 0);
}

/* The same for a job, with the request of each item. They must stay until its answer or `ended`. */
static inline void link_send_job(struct worker_link *link, struct pack *pack,
                                 const struct bytes *requests, size_t count)
{
    link->methods->send(link, pack, requests, count);
}

/* Asks the worker to exit. It drops what it has in hand. */
static inline void link_stop(struct worker_link *link)
{
    link->methods->stop(link);
}

/* Ends the link without asking. No message follows. It may be called again until `ended`. */
static inline void link_kill(struct worker_link *link)
{
    link->methods->kill(link);
}

#endif

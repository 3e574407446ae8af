/* One request on its way, and the table that finds it by its id. */
#ifndef LIBOPD_CALL_H
#define LIBOPD_CALL_H

#include "client/libopd/link.h"

#include <opd/client.h>
#include <time.h>

#define NEVER INT64_MAX

/* Times are microseconds on this clock. */
static inline int64_t monotonic_us(void)
{
    struct timespec now = {0};

    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static inline struct timespec monotonic_timespec(int64_t time)
{
    return (struct timespec){.tv_sec = time / 1000000, .tv_nsec = time % 1000000 * 1000};
}

TAILQ_HEAD(call_list, client_call);

struct client_call {
    uint64_t id;            /* first, for the table; its low bits go on the wire */
    opd_callback *callback; /* NULL if a thread waits for it */
    void *context;

    struct frame *frame;
    size_t timeout_at;       /* of the value of `timeout_ms` in the message, or 0 */
    int64_t daemon_deadline; /* what `timeout_ms` amounts to */
    int64_t limit_ms;        /* the client's own */
    int64_t deadline;
    TAILQ_ENTRY(client_call) by_deadline;

    int retries;
    int most_retries;
    bool reached; /* a daemon, in some attempt that failed */
    int64_t retry_time;
    struct route *route;     /* while an attempt is under way */
    uint64_t last_route;     /* the key of the latest attempt's */
    uint64_t replies_before; /* on that route */

    struct call_list *list; /* the one that it is in, or NULL */
    TAILQ_ENTRY(client_call) entry;
    bool done;
    opd_reply *reply;
    opd_error error; /* if it is done without a reply */
};

/* Packs the request, of which nothing is borrowed afterwards. `token` may be NULL. */
opd_status call_new(struct client_call **call, const opd_request *request, const char *token,
                    opd_error *error);
void call_free(struct client_call *call);

/* Sets the client's own limit, from now. 0 or less: none. */
void call_set_limit(struct client_call *call, int64_t milliseconds);

/* Lowers the message's `timeout_ms`, if it has one, to what is left of it. */
void call_shorten_timeout(struct client_call *call, int64_t now);

/* To the end of `list`, or into none. */
void call_move(struct client_call *call, struct call_list *list);

/* Starts as zeros. */
struct call_table {
    void *root; /* of a tsearch() tree */
    uint64_t last_id;
};

/* Gives the call its id. Returns false if memory is short. */
bool call_table_add(struct call_table *table, struct client_call *call);
void call_table_remove(struct call_table *table, const struct client_call *call);

/* Looks only at the bits that go on the wire. */
struct client_call *call_table_find(const struct call_table *table, uint64_t id);

#endif

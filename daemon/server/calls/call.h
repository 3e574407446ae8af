/* One request, from its first byte to its one reply. Front ends know calls and nothing further in.
 *
 *     call_new -> call_space, call_fill ... -> call_submit -> queue <-> job -> call_answer
 *
 * A call is owned by its front end until call_submit(), and then by the server. Its reply may go
 * out while a worker still runs it; its memory is then held until that worker has answered or died.
 */
#ifndef SERVER_CALLS_CALL_H
#define SERVER_CALLS_CALL_H

#include <uv.h>

#include "daemon/server/calls/batcher.h"
#include "daemon/server/calls/budget.h"
#include "daemon/server/calls/region.h"
#include "daemon/server/clients/framing.h"
#include "daemon/server/clients/seats.h"
#include "proto/pack.h"

struct lane;
struct server;

/* A whole msgpack reply. */
struct reply {
    const char *data;
    size_t size;
    struct slot *slot; /* holds `data`; */
    char *heap;        /* or this does; or neither, and it is constant */
};

void reply_release(struct reply *reply);

TAILQ_HEAD(call_list, call);

/* A front end's client. */
struct caller {
    /* Takes over the reply. It must not free the caller or call caller_leave(). */
    void (*deliver)(struct caller *caller, const struct route *route, struct reply reply);

    bool admin;             /* see access_trusts_peer() */
    bool lingers;           /* its calls are still admitted while the daemon drains */
    struct call_list calls; /* submitted and not answered */
    size_t in_flight;       /* their number, plus any replies that the front end counts as unsent */
    struct seat seat;
    struct holdings holdings;
    struct client client;
    struct server *server; /* once it has had a call */
};

struct call {
    struct server *server;
    struct caller *caller; /* NULL once answered or abandoned */
    struct route route;
    TAILQ_ENTRY(call) link;

    char *message;
    size_t size;
    size_t received;
    size_t capacity;
    struct slot *slot; /* holds `message`, unless that is on the heap */

    struct request request;
    size_t input_bytes; /* dense */
    struct lane *lane;  /* NULL until routed */
    struct ticket ticket;
    uv_timer_t *timeout;

    struct slot *reply_slot; /* set while a worker has the call */
    size_t reply_capacity;
    size_t reply_needs; /* as a worker said */
    unsigned resizes;
    unsigned crashes;
    int64_t queue_us;
};

void caller_init(struct caller *caller,
                 void (*deliver)(struct caller *, const struct route *, struct reply));

/* Abandons the caller's calls: those that wait never run. It must come before the caller is freed.
 */
void caller_leave(struct caller *caller);

/* Answers them all. */
void caller_fail(struct caller *caller, const opd_error *error);

/* Refuses a message that never became a call. */
void caller_refuse(struct caller *caller, const struct route *route, const opd_error *error);

/* For a message of `size` bytes. NULL on failure. With a caller, the message keeps to that caller's
 * share of the budget as it arrives. */
struct call *call_new(struct server *server, struct caller *caller, uint64_t size,
                      opd_error *error);

/* For a whole message that lies in a slot of the request memory. Unless this fails and returns
 * NULL, the call takes the slot. */
struct call *call_adopt(struct server *server, struct slot *slot, char *message, size_t size,
                        opd_error *error);

/* Where the message's next bytes go, and how many fit there; NULL if the budget is spent. */
char *call_space(struct call *call, size_t *size, opd_error *error);
void call_fill(struct call *call, size_t size);

/* For a call that was not submitted; takes NULL. */
void call_free(struct call *call);

/* Hands over a whole message. The reply may be delivered before this returns. */
void call_submit(struct call *call, struct caller *caller, const struct route *route);

/* The rest is for the server. Each of these ends the call, and frees it unless a worker has it. */
void call_answer(struct call *call, opd_status status, struct reply reply);
void call_succeed(struct call *call, struct pack *pack); /* takes over a pack on the heap */
void call_fail(struct call *call, const opd_error *error);

/* Why the message has no room in the budget. Returns OPD_OVERLOADED. */
opd_status call_refuse_message(const struct call *call, opd_error *error);

/* Fails the call if its time is up. */
bool call_expire(struct call *call, int64_t now_ns);

/* Fails every call that waits in a queue. */
void queue_fail(struct queue *queue, const opd_error *error);

struct call *call_of(struct ticket *ticket);

#endif

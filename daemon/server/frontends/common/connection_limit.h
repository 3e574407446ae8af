/* The limit on connections (--max-connections), which all front ends share.
 *
 * A connection is anonymous until it makes an authorised request; `health` is open to all and does
 * not count. At the limit, a new client evicts the anonymous connection that has been idle for
 * longest, so those who lack a token cannot keep out those who have one.
 *
 * One that is sending a request may yet show a token, and so goes after the silent ones. That holds
 * for half of the slots only: else half-sent requests could leave newcomers a single slot, which
 * each would lose to the next before it had spoken. */
#ifndef SERVER_FRONTENDS_COMMON_CONNECTION_LIMIT_H
#define SERVER_FRONTENDS_COMMON_CONNECTION_LIMIT_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

enum connection_activity {
    CONNECTION_SILENT,
    CONNECTION_SENDING, /* a request that is not yet known to be authorised */
    CONNECTION_BUSY,    /* or authorised: it must not be evicted */
};

struct eviction_queue {
    TAILQ_HEAD(connection_slot_list, connection_slot) list; /* the longest idle first */
    size_t count;
};

struct connection_limit {
    size_t most;
    size_t taken;
    bool warned; /* of refusals, since it was last half empty */
    struct eviction_queue silent;
    struct eviction_queue sending;
};

/* A zeroed one is not taken, and takes every function below. */
struct connection_slot {
    struct connection_limit *limit; /* NULL unless it is taken */
    void (*evict)(void *owner);
    void *owner;
    struct eviction_queue *queue; /* NULL if it cannot be evicted */
    TAILQ_ENTRY(connection_slot) link;
};

void connection_limit_init(struct connection_limit *limit, size_t most);

/* Whether connection_slot_take() would succeed. The first time that it would not, this says so in
 * the log. */
bool connection_limit_has_room(struct connection_limit *limit);

/* False if there is no room. `evict` closes the owner's connection once it has lost the slot. */
bool connection_slot_take(struct connection_slot *slot, struct connection_limit *limit,
                          void (*evict)(void *owner), void *owner);
void connection_slot_release(struct connection_slot *slot);

/* Its owner has just done something, and is left in this state. */
void connection_slot_update(struct connection_slot *slot, enum connection_activity use);

#endif

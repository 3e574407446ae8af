/* The limit on connections, which both front ends share.
 *
 * A stranger is a connection that has never made an authorised request; `health` is open to all and
 * does not count. At the limit, a new client takes the seat of the stranger that has been idle for
 * longest, so those who lack a token cannot keep out those who have one. */
#ifndef SERVER_CLIENTS_SEATS_H
#define SERVER_CLIENTS_SEATS_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

struct seats {
    size_t limit;
    size_t taken;
    bool warned;                           /* of refusals, since they were last half empty */
    TAILQ_HEAD(seat_list, seat) strangers; /* with nothing in flight, the longest idle first */
};

/* A zeroed one is not taken, and takes every function below. */
struct seat {
    struct seats *seats; /* NULL unless it is taken */
    void (*evict)(void *owner);
    void *owner;
    bool kept;   /* its owner is no stranger */
    bool listed; /* in seats->strangers */
    TAILQ_ENTRY(seat) link;
};

void seats_init(struct seats *seats, size_t limit);

/* Whether seat_take() would succeed. The first time that it would not, this says so in the log. */
bool seats_have_room(struct seats *seats);

/* False if there is no room. `evict` closes the owner's connection once it has lost the seat. */
bool seat_take(struct seat *seat, struct seats *seats, void (*evict)(void *owner), void *owner);
void seat_leave(struct seat *seat);

/* Its owner has just done something, and is left with or without anything in flight. */
void seat_stir(struct seat *seat, bool busy);

/* Its owner has made an authorised request. */
void seat_keep(struct seat *seat);

#endif

/* The limit on connections, which both front ends share.
 *
 * A stranger is a connection that has never made an authorised request; `health` is open to all and
 * does not count. At the limit, a new client takes the seat of the stranger that has been idle for
 * longest, so those who lack a token cannot keep out those who have one.
 *
 * A stranger that is sending a request may yet show a token, and so gives way after the silent
 * ones. That holds for half of the seats only: else half-sent requests could leave newcomers a
 * single seat, which each would lose to the next before it had spoken. */
#ifndef SERVER_CLIENTS_SEATS_H
#define SERVER_CLIENTS_SEATS_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

enum seat_use {
    SEAT_SILENT,
    SEAT_SENDING, /* a request that is not yet known to be authorised */
    SEAT_BUSY,    /* it must not be displaced now */
};

struct seat_queue {
    TAILQ_HEAD(seat_list, seat) list; /* the longest idle first */
    size_t count;
};

struct seats {
    size_t limit;
    size_t taken;
    bool warned; /* of refusals, since they were last half empty */
    struct seat_queue silent;
    struct seat_queue sending;
};

/* A zeroed one is not taken, and takes every function below. */
struct seat {
    struct seats *seats; /* NULL unless it is taken */
    void (*evict)(void *owner);
    void *owner;
    bool kept;                /* its owner is no stranger */
    struct seat_queue *queue; /* NULL if it cannot be displaced */
    TAILQ_ENTRY(seat) link;
};

void seats_init(struct seats *seats, size_t limit);

/* Whether seat_take() would succeed. The first time that it would not, this says so in the log. */
bool seats_have_room(struct seats *seats);

/* False if there is no room. `evict` closes the owner's connection once it has lost the seat. */
bool seat_take(struct seat *seat, struct seats *seats, void (*evict)(void *owner), void *owner);
void seat_leave(struct seat *seat);

/* Its owner has just done something, and is left in this state. */
void seat_stir(struct seat *seat, enum seat_use use);

/* Its owner has made an authorised request. */
void seat_keep(struct seat *seat);

#endif

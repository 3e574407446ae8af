/* Decides what runs next. It does no I/O, reads no clock and allocates nothing.
 *
 * The highest priority goes first. So that low priorities do not starve, one turn in BATCHER_TURNS
 * goes to the oldest ticket, if that has waited BATCHER_PATIENCE_NS.
 *
 * Within a priority there is fair queueing at two levels. Queues get equal shares of the workers'
 * time, and within a queue clients get equal shares of the bytes that run. Neither saves up a share
 * that it does not use.
 *
 * A batch is whatever gathered while the workers were busy, unless its queue asks for a delay. A
 * worker with a device takes several full ones at once, and uploads each while it computes the
 * last.
 */
#ifndef SERVER_CALLS_BATCHER_H
#define SERVER_CALLS_BATCHER_H

#include <sys/queue.h>

#include "proto/request.h"

enum {
    BATCHER_WORKERS = 64,
    BATCHER_TURNS = 8,
    /* More would hide more of the uploads, but the first batch's replies wait for the last. */
    BATCHER_DEVICE_BATCHES = 4,
    BATCHER_PATIENCE_NS = 1000000000,
    /* A batch grows past the slice only if no other queue has had a turn for so long. */
    BATCHER_SLICE_NS = 20000000,
    BATCHER_SOLITUDE_NS = 1000000000,
};

TAILQ_HEAD(ticket_list, ticket);

/* Whoever sends requests, as far as fairness goes. */
struct client {
    struct ticket_list tickets; /* those that wait, in any queue, as they were added */
    size_t tally;               /* scratch */
};

/* A request's place in line. The owner sets the first group, and zeroes the rest. */
struct ticket {
    const struct request *request;
    struct client *client;
    int64_t arrived_ns;
    int64_t deadline_ns; /* or INT64_MAX */
    size_t bytes;        /* of its inputs, which stand for its cost */
    bool alone;          /* shares no run */
    uint64_t barred;     /* the set of workers that are known to refuse it */

    struct queue *queue; /* NULL unless it waits */
    bool has_run;
    double place; /* the queue's progress at which it is due */
    TAILQ_ENTRY(ticket) link;
    TAILQ_ENTRY(ticket) client_link;
};

/* An amount of work. */
struct work {
    int64_t samples;
    int64_t bytes;
};

/* What a job took, in nanoseconds. */
struct pace {
    double per_sample;
    double per_byte;
};

struct queue {
    size_t max_batch;     /* in samples; 1 merges nothing */
    size_t max_length;    /* which the owner enforces */
    int64_t max_delay_ns; /* for a batch to fill although a worker is idle */
    uint64_t workers;     /* the set of those that can run its requests */
    uint64_t preferred;   /* those among them that take requests without a device; 0 for all */
    int64_t missed_ns;    /* when one of its requests last timed out, or 0. The owner sets it */

    size_t length;
    struct work work;     /* that waits */
    double progress;      /* in bytes for each client */
    int64_t spent_ns;     /* of workers' time, on the batcher's scale */
    struct pace paces[2]; /* of the last jobs */
    struct batcher *batcher;
    struct ticket_list tickets; /* by priority, then place */
    TAILQ_ENTRY(queue) link;
};

/* It points to no queue that is empty. */
struct batcher {
    const char *devices[BATCHER_WORKERS]; /* by worker; NULL is the CPU. The owner sets them */
    bool hurries;                         /* no queue delays. The owner sets it */

    TAILQ_HEAD(queue_list, queue) waiting; /* those with tickets, next in turn first */
    unsigned turns;                        /* since the oldest ticket had one */
    int64_t spent_ns;                      /* a queue that returns starts no lower */
    uintptr_t last_queue;                  /* that had a turn; it may be gone */
    int64_t last_turn_ns;
    int64_t crowded_until_ns;
};

/* What a queue owes for a job. */
struct bill {
    struct work work;
    int64_t started_ns;
    int64_t advance_ns; /* the estimate, which was charged at the start */
};

void batcher_init(struct batcher *batcher);
void client_init(struct client *client);
void queue_init(struct queue *queue, struct batcher *batcher);

/* A ticket that has run, and comes back to run again, goes to the front of its priority. */
void queue_add(struct queue *queue, struct ticket *ticket);
void queue_remove(struct ticket *ticket);

/* For a full queue: the ticket that should make room for one of `client`'s, or NULL. It is the last
 * of a client that holds far more of the queue. */
struct ticket *queue_excess(const struct queue *queue, struct client *client);

/* Whether one of the queue's workers would take the ticket. */
bool queue_has_taker(const struct queue *queue, const struct ticket *ticket);

/* Removes the tickets of the next job for `worker`, all of one queue, and returns their number.
 * `idle` is the set of idle workers, itself included, for which it leaves equal shares. */
size_t batcher_take(struct batcher *batcher, int64_t now_ns, unsigned worker, uint64_t idle,
                    struct ticket **tickets, size_t capacity);

/* The first time after `now_ns` at which a queue's delay ends, or INT64_MAX. */
int64_t batcher_wake_ns(const struct batcher *batcher, int64_t now_ns);

/* Call these when tickets that were taken start to run, and when they have run. */
struct bill queue_open_bill(struct queue *queue, struct ticket *const *tickets, size_t count,
                            int64_t now_ns);
void queue_close_bill(struct queue *queue, const struct bill *bill, int64_t now_ns);

#endif

#include "daemon/server/calls/batcher.h"

#include <string.h>

#include "daemon/base/size.h"
#include "proto/fit.h"

enum {
    TICKET_BYTES = 1024, /* what a request costs beside its inputs */
};

/* Sums of work stay in range whatever a request claims. */
static const int64_t most_work = (int64_t)1 << 36;

/* A run may take this many times its estimate and still be in time. */
static const double margin = 1.25;

/* One worker's call for work. */
struct turn {
    const struct batcher *batcher;
    int64_t now_ns;
    unsigned worker;
};

void batcher_init(struct batcher *batcher)
{
    *batcher = (struct batcher){0};
    TAILQ_INIT(&batcher->waiting);
}

void client_init(struct client *client)
{
    TAILQ_INIT(&client->tickets);
}

void queue_init(struct queue *queue, struct batcher *batcher)
{
    *queue = (struct queue){.max_batch = 1, .max_length = SIZE_MAX, .batcher = batcher};
    TAILQ_INIT(&queue->tickets);
}

static int64_t earlier(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static int64_t later(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static double lesser(double a, double b)
{
    return a < b ? a : b;
}

/* ---- Estimates ---- */

static struct work work_of(const struct ticket *ticket)
{
    return (struct work){
        .samples = earlier(later(request_samples(ticket->request), 1), most_work),
        .bytes = (int64_t)size_min(ticket->bytes, (size_t)most_work) + TICKET_BYTES,
    };
}

/* `sign` is 1 or -1. */
static struct work work_add(struct work sum, const struct ticket *ticket, int sign)
{
    struct work work = work_of(ticket);

    return (struct work){sum.samples + sign * work.samples, sum.bytes + sign * work.bytes};
}

/* The least that the last jobs suggest. Too low an estimate only loses an optimisation, whereas one
 * that a new plan or a stall had inflated would hold back requests that could run. */
static double estimate_ns(const struct queue *queue, struct work work)
{
    const struct pace *paces = queue->paces;

    return lesser(lesser(paces[0].per_sample, paces[1].per_sample) * (double)work.samples,
                  lesser(paces[0].per_byte, paces[1].per_byte) * (double)work.bytes);
}

static bool ends_by(const struct queue *queue, struct work work, int64_t now_ns,
                    int64_t deadline_ns)
{
    return margin * estimate_ns(queue, work) <= (double)(deadline_ns - now_ns);
}

struct bill queue_open_bill(struct queue *queue, struct ticket *const *tickets, size_t count,
                            int64_t now_ns)
{
    struct bill bill = {.started_ns = now_ns};

    for (size_t i = 0; i < count; i++) {
        bill.work = work_add(bill.work, tickets[i], 1);
    }
    bill.advance_ns = (int64_t)lesser(estimate_ns(queue, bill.work), BATCHER_PATIENCE_NS);
    queue->spent_ns += bill.advance_ns;
    return bill;
}

void queue_close_bill(struct queue *queue, const struct bill *bill, int64_t now_ns)
{
    int64_t took_ns = now_ns - bill->started_ns;

    queue->spent_ns += took_ns - bill->advance_ns;
    queue->paces[1] = queue->paces[0];
    queue->paces[0] = (struct pace){(double)took_ns / (double)bill->work.samples,
                                    (double)took_ns / (double)bill->work.bytes};
}

/* ---- The order within a queue ---- */

static bool goes_before(const struct ticket *a, const struct ticket *b)
{
    if (a->request->priority != b->request->priority) {
        return a->request->priority > b->request->priority;
    }
    if (a->has_run != b->has_run) {
        return a->has_run;
    }
    return a->has_run ? a->arrived_ns < b->arrived_ns : a->place < b->place;
}

/* A ticket is due its own size after the queue's progress, or after its client's previous one. */
static double find_place(const struct queue *queue, const struct ticket *ticket)
{
    const struct ticket *previous = TAILQ_LAST(&ticket->client->tickets, ticket_list);

    while (previous && (previous->queue != queue || previous->has_run ||
                        previous->request->priority != ticket->request->priority)) {
        previous = TAILQ_PREV(previous, ticket_list, client_link);
    }
    bool behind = previous && previous->place > queue->progress;
    return (behind ? previous->place : queue->progress) + (double)work_of(ticket).bytes;
}

void queue_add(struct queue *queue, struct ticket *ticket)
{
    struct ticket *ahead = TAILQ_LAST(&queue->tickets, ticket_list);

    if (queue->length++ == 0) {
        queue->progress = 0;
        queue->spent_ns = later(queue->spent_ns, queue->batcher->spent_ns);
        TAILQ_INSERT_TAIL(&queue->batcher->waiting, queue, link);
    }
    ticket->place = ticket->has_run ? queue->progress : find_place(queue, ticket);
    while (ahead && goes_before(ticket, ahead)) {
        ahead = TAILQ_PREV(ahead, ticket_list, link);
    }
    if (ahead) {
        TAILQ_INSERT_AFTER(&queue->tickets, ahead, ticket, link);
    } else {
        TAILQ_INSERT_HEAD(&queue->tickets, ticket, link);
    }
    TAILQ_INSERT_TAIL(&ticket->client->tickets, ticket, client_link);
    ticket->queue = queue;
    queue->work = work_add(queue->work, ticket, 1);
}

void queue_remove(struct ticket *ticket)
{
    struct queue *queue = ticket->queue;

    TAILQ_REMOVE(&queue->tickets, ticket, link);
    TAILQ_REMOVE(&ticket->client->tickets, ticket, client_link);
    ticket->queue = NULL;
    queue->work = work_add(queue->work, ticket, -1);
    if (--queue->length == 0) {
        TAILQ_REMOVE(&queue->batcher->waiting, queue, link);
    }
}

struct ticket *queue_excess(const struct queue *queue, struct client *client)
{
    struct ticket *excess = NULL;
    struct ticket *ticket;
    size_t most = 0;

    client->tally = 0;
    for (ticket = TAILQ_FIRST(&queue->tickets); ticket; ticket = TAILQ_NEXT(ticket, link)) {
        ticket->client->tally = 0;
    }
    for (ticket = TAILQ_FIRST(&queue->tickets); ticket; ticket = TAILQ_NEXT(ticket, link)) {
        if (++ticket->client->tally >= most && !ticket->has_run) {
            most = ticket->client->tally;
            excess = ticket;
        }
    }
    /* The gap keeps clients with about equal shares from displacing each other to no end. */
    return most > 2 * (client->tally + 1) ? excess : NULL;
}

/* ---- Which queue ---- */

/* When the queue stops waiting for its batch to fill. A request waits for at most half its time. */
static int64_t ripe_ns(const struct queue *queue)
{
    int64_t ripe = INT64_MAX;

    if (queue->max_delay_ns == 0 || queue->batcher->hurries || queue->length >= queue->max_length ||
        queue->work.samples >= (int64_t)queue->max_batch) {
        return INT64_MIN;
    }
    for (const struct ticket *ticket = TAILQ_FIRST(&queue->tickets); ticket;
         ticket = TAILQ_NEXT(ticket, link)) {
        bool merges = !ticket->has_run && requests_merge(ticket->request, ticket->request);
        int64_t wait = earlier(queue->max_delay_ns, (ticket->deadline_ns - ticket->arrived_ns) / 2);

        ripe = earlier(ripe, ticket->arrived_ns + (merges ? wait : 0));
    }
    return ripe;
}

int64_t batcher_wake_ns(const struct batcher *batcher, int64_t now_ns)
{
    int64_t wake = INT64_MAX;

    for (const struct queue *queue = TAILQ_FIRST(&batcher->waiting); queue;
         queue = TAILQ_NEXT(queue, link)) {
        int64_t ripe = ripe_ns(queue);

        wake = ripe > now_ns ? earlier(wake, ripe) : wake;
    }
    return wake;
}

static bool has(uint64_t workers, unsigned worker)
{
    return workers >> worker & 1;
}

static const char *device_of(const struct batcher *batcher, unsigned worker)
{
    return batcher->devices[worker] ? batcher->devices[worker] : "cpu";
}

/* For a worker that has the ticket's model. */
static bool suits(const struct queue *queue, const struct ticket *ticket, unsigned worker)
{
    if (has(ticket->barred, worker)) {
        return false;
    }
    if (ticket->request->device) {
        return strcmp(ticket->request->device, device_of(queue->batcher, worker)) == 0;
    }
    return queue->preferred == 0 || has(queue->preferred, worker);
}

/* How many of these workers could run the ticket. */
static size_t count_takers(const struct queue *queue, const struct ticket *ticket, uint64_t workers)
{
    size_t count = 0;

    for (workers &= queue->workers; workers != 0; workers &= workers - 1) {
        count += suits(queue, ticket, (unsigned)__builtin_ctzll(workers));
    }
    return count;
}

bool queue_has_taker(const struct queue *queue, const struct ticket *ticket)
{
    return count_takers(queue, ticket, UINT64_MAX) > 0;
}

/* This ticket or the next that suits the worker, or NULL. */
static struct ticket *on_device(const struct turn *turn, struct ticket *ticket)
{
    while (ticket && !suits(ticket->queue, ticket, turn->worker)) {
        ticket = TAILQ_NEXT(ticket, link);
    }
    return ticket;
}

static struct ticket *first_of(const struct turn *turn, const struct queue *queue)
{
    bool open = has(queue->workers, turn->worker) && ripe_ns(queue) <= turn->now_ns;

    return open ? on_device(turn, TAILQ_FIRST(&queue->tickets)) : NULL;
}

static struct ticket *next_of(const struct turn *turn, const struct ticket *ticket)
{
    return on_device(turn, TAILQ_NEXT(ticket, link));
}

static struct ticket *most_urgent(const struct turn *turn)
{
    struct ticket *best = NULL;

    for (struct queue *queue = TAILQ_FIRST(&turn->batcher->waiting); queue;
         queue = TAILQ_NEXT(queue, link)) {
        struct ticket *first = first_of(turn, queue);

        if (first && (!best || first->request->priority > best->request->priority ||
                      (first->request->priority == best->request->priority &&
                       queue->spent_ns < best->queue->spent_ns))) {
            best = first;
        }
    }
    return best;
}

/* The oldest ticket of a priority below `urgent`'s that has waited long enough, or NULL. */
static struct ticket *starving(const struct turn *turn, const struct ticket *urgent)
{
    int64_t latest = turn->now_ns - BATCHER_PATIENCE_NS;
    struct ticket *oldest = NULL;

    for (struct queue *queue = TAILQ_FIRST(&turn->batcher->waiting); queue;
         queue = TAILQ_NEXT(queue, link)) {
        for (struct ticket *ticket = first_of(turn, queue); ticket;
             ticket = next_of(turn, ticket)) {
            if (ticket->request->priority < urgent->request->priority &&
                ticket->arrived_ns <= latest) {
                oldest = ticket;
                latest = ticket->arrived_ns - 1;
            }
        }
    }
    return oldest;
}

/* ---- Which tickets ---- */

/* Whether the ticket has used half of its time, in a queue that has just missed a deadline. If an
 * overloaded queue ran in order, each request would start too late and none would be in time. */
static bool is_stale(const struct turn *turn, const struct ticket *ticket)
{
    int64_t missed_ns = ticket->queue->missed_ns;
    int64_t timeout_ns = ticket->deadline_ns - ticket->arrived_ns;

    return missed_ns > 0 && turn->now_ns - missed_ns < timeout_ns &&
           turn->now_ns - ticket->arrived_ns > timeout_ns / 2;
}

static bool can_end(const struct turn *turn, const struct ticket *ticket)
{
    return ends_by(ticket->queue, work_of(ticket), turn->now_ns, ticket->deadline_ns);
}

/* Within its priority, a ticket that cannot end in time gives way to any that can, and a stale one
 * to a fresh one with the same timeout. Those that are passed over stay until they expire. */
static struct ticket *most_promising(const struct turn *turn, struct ticket *first)
{
    struct ticket *stale = NULL;

    for (struct ticket *ticket = first;
         ticket && ticket->request->priority == first->request->priority;
         ticket = next_of(turn, ticket)) {
        if (!can_end(turn, ticket) ||
            (stale && ticket->request->timeout_ms != stale->request->timeout_ms)) {
            continue;
        }
        if (!is_stale(turn, ticket)) {
            return ticket;
        }
        stale = stale ? stale : ticket;
    }
    return stale ? stale : first;
}

static struct ticket *choose(struct batcher *batcher, const struct turn *turn)
{
    struct ticket *urgent = most_urgent(turn);
    struct ticket *oldest = NULL;

    if (!urgent) {
        return NULL;
    }
    if (++batcher->turns == BATCHER_TURNS) {
        batcher->turns = 0;
        oldest = starving(turn, urgent);
    }
    if (oldest) {
        return oldest;
    }
    batcher->spent_ns = later(batcher->spent_ns, urgent->queue->spent_ns);
    return most_promising(turn, urgent);
}

/* Notes that the queue has a turn, and returns the time by which its batch should end. */
static int64_t begin_turn(struct batcher *batcher, struct queue *queue, int64_t now_ns)
{
    if (batcher->last_queue && batcher->last_queue != (uintptr_t)queue) {
        batcher->crowded_until_ns = batcher->last_turn_ns + BATCHER_SOLITUDE_NS;
    }
    batcher->last_queue = (uintptr_t)queue;
    batcher->last_turn_ns = now_ns;
    TAILQ_REMOVE(&batcher->waiting, queue, link);
    TAILQ_INSERT_TAIL(&batcher->waiting, queue, link);
    return now_ns < batcher->crowded_until_ns ? now_ns + BATCHER_SLICE_NS : INT64_MAX;
}

/* How many samples a job may gather, if this many workers share the queue. */
static int64_t most_samples(const struct turn *turn, const struct queue *queue, size_t takers)
{
    int64_t batch = (int64_t)queue->max_batch;
    int64_t full = queue->work.samples / (int64_t)takers / batch;
    bool overlaps = batch > 1 && strcmp(device_of(turn->batcher, turn->worker), "cpu") != 0;

    return overlaps ? batch * earlier(later(full, 1), BATCHER_DEVICE_BATCHES) : batch;
}

/* Adds to tickets[0] those that can share its runs, and returns the number of all. */
static size_t gather(const struct turn *turn, int64_t end_ns, int64_t samples,
                     struct ticket **tickets, size_t most)
{
    const struct ticket *leader = tickets[0];
    const struct queue *queue = leader->queue;
    bool fresh = !is_stale(turn, leader);
    struct work work = work_of(leader);
    size_t count = 1;

    end_ns = earlier(end_ns, leader->deadline_ns);
    for (struct ticket *ticket = TAILQ_FIRST(&queue->tickets);
         ticket && count < most && work.samples < samples; ticket = TAILQ_NEXT(ticket, link)) {
        struct work more = work_add(work, ticket, 1);

        if (ticket != leader && !ticket->alone && more.samples <= samples &&
            ends_by(queue, more, turn->now_ns, earlier(end_ns, ticket->deadline_ns)) &&
            !(fresh && is_stale(turn, ticket)) &&
            requests_merge(leader->request, ticket->request)) {
            tickets[count++] = ticket;
            end_ns = earlier(end_ns, ticket->deadline_ns);
            work = more;
        }
    }
    return count;
}

/* Progress passes the leader. It passes the others only where they did not jump the line. */
static void advance(struct queue *queue, struct ticket *const *taken, size_t count)
{
    const struct ticket *next = TAILQ_FIRST(&queue->tickets);
    int64_t priority = taken[0]->request->priority;

    for (size_t i = 0; i < count; i++) {
        bool in_line = i == 0 || (taken[i]->request->priority == priority &&
                                  !(next && goes_before(next, taken[i])));

        if (in_line && taken[i]->place > queue->progress) {
            queue->progress = taken[i]->place;
        }
    }
}

size_t batcher_take(struct batcher *batcher, int64_t now_ns, unsigned worker, uint64_t idle,
                    struct ticket **tickets, size_t capacity)
{
    struct turn turn = {batcher, now_ns, worker};
    struct ticket *leader = choose(batcher, &turn);

    if (!leader) {
        return 0;
    }
    struct queue *queue = leader->queue;
    size_t takers = size_max(count_takers(queue, leader, idle), 1);
    int64_t samples = most_samples(&turn, queue, takers);
    /* A queue that waits for full batches does not want them divided again. */
    size_t share = queue->max_delay_ns > 0 ? queue->length : (queue->length + takers - 1) / takers;
    size_t most = leader->alone ? 1 : size_min(capacity, share);

    tickets[0] = leader;
    size_t count = gather(&turn, begin_turn(batcher, queue, now_ns), samples, tickets, most);
    for (size_t i = 0; i < count; i++) {
        queue_remove(tickets[i]);
    }
    advance(queue, tickets, count);
    for (size_t i = 0; i < count; i++) {
        tickets[i]->has_run = true;
    }
    return count;
}

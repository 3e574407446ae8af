#include "daemon/server/clients/seats.h"

#include "daemon/base/log.h"

void seats_init(struct seats *seats, size_t limit)
{
    *seats = (struct seats){.limit = limit};
    TAILQ_INIT(&seats->silent.list);
    TAILQ_INIT(&seats->sending.list);
}

/* NULL if nobody can be displaced. */
static struct seat *next_to_give_way(const struct seats *seats)
{
    bool senders_first = seats->silent.count == 0 || seats->sending.count > (seats->limit + 1) / 2;

    return TAILQ_FIRST(senders_first ? &seats->sending.list : &seats->silent.list);
}

bool seats_have_room(struct seats *seats)
{
    bool full = seats->taken >= seats->limit && !next_to_give_way(seats);

    if (full && !seats->warned) {
        log_warning("refusing clients at the limit of %zu connections (--max-connections)",
                    seats->limit);
    }
    seats->warned = full || (seats->warned && seats->taken >= seats->limit / 2);
    return !full;
}

static void unlist(struct seat *seat)
{
    if (seat->queue) {
        TAILQ_REMOVE(&seat->queue->list, seat, link);
        seat->queue->count--;
        seat->queue = NULL;
    }
}

bool seat_take(struct seat *seat, struct seats *seats, void (*evict)(void *owner), void *owner)
{
    if (!seats_have_room(seats)) {
        return false;
    }
    if (seats->taken >= seats->limit) {
        struct seat *idlest = next_to_give_way(seats);

        log_debug("closing a connection: it has made no authorised request, and a new one needs "
                  "its place (--max-connections)");
        seat_leave(idlest);
        idlest->evict(idlest->owner);
    }
    *seat = (struct seat){.seats = seats, .evict = evict, .owner = owner};
    seats->taken++;
    seat_stir(seat, SEAT_SILENT);
    return true;
}

void seat_leave(struct seat *seat)
{
    if (seat->seats) {
        unlist(seat);
        seat->seats->taken--;
        seat->seats = NULL;
    }
}

void seat_stir(struct seat *seat, enum seat_use use)
{
    unlist(seat);
    if (seat->seats && !seat->kept && use != SEAT_BUSY) {
        seat->queue = use == SEAT_SENDING ? &seat->seats->sending : &seat->seats->silent;
        TAILQ_INSERT_TAIL(&seat->queue->list, seat, link);
        seat->queue->count++;
    }
}

void seat_keep(struct seat *seat)
{
    unlist(seat);
    seat->kept = true;
}

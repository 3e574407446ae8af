#include "daemon/server/clients/seats.h"

#include "daemon/base/log.h"

void seats_init(struct seats *seats, size_t limit)
{
    *seats = (struct seats){.limit = limit};
    TAILQ_INIT(&seats->strangers);
}

bool seats_have_room(struct seats *seats)
{
    bool full = seats->taken >= seats->limit && TAILQ_EMPTY(&seats->strangers);

    if (full && !seats->warned) {
        log_warning("refusing clients at the limit of %zu connections (--max-connections)",
                    seats->limit);
    }
    seats->warned = full || (seats->warned && seats->taken >= seats->limit / 2);
    return !full;
}

static void unlist(struct seat *seat)
{
    if (seat->listed) {
        TAILQ_REMOVE(&seat->seats->strangers, seat, link);
        seat->listed = false;
    }
}

bool seat_take(struct seat *seat, struct seats *seats, void (*evict)(void *owner), void *owner)
{
    if (!seats_have_room(seats)) {
        return false;
    }
    if (seats->taken >= seats->limit) {
        struct seat *idlest = TAILQ_FIRST(&seats->strangers);

        log_debug("closing a connection: it has made no authorised request, and a new one needs "
                  "its place (--max-connections)");
        seat_leave(idlest);
        idlest->evict(idlest->owner);
    }
    *seat = (struct seat){.seats = seats, .evict = evict, .owner = owner};
    seats->taken++;
    seat_stir(seat, false);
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

void seat_stir(struct seat *seat, bool busy)
{
    unlist(seat);
    if (seat->seats && !seat->kept && !busy) {
        TAILQ_INSERT_TAIL(&seat->seats->strangers, seat, link);
        seat->listed = true;
    }
}

void seat_keep(struct seat *seat)
{
    unlist(seat);
    seat->kept = true;
}

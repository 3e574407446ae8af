#include "daemon/server/frontends/common/connection_limit.h"

#include "daemon/base/log.h"

void connection_limit_init(struct connection_limit *limit, size_t most)
{
    *limit = (struct connection_limit){.most = most};
    TAILQ_INIT(&limit->silent.list);
    TAILQ_INIT(&limit->sending.list);
}

/* NULL if nobody can be evicted. */
static struct connection_slot *next_to_evict(const struct connection_limit *limit)
{
    bool senders_first = limit->silent.count == 0 || limit->sending.count > (limit->most + 1) / 2;

    return TAILQ_FIRST(senders_first ? &limit->sending.list : &limit->silent.list);
}

bool connection_limit_has_room(struct connection_limit *limit)
{
    bool full = limit->taken >= limit->most && !next_to_evict(limit);

    if (full && !limit->warned) {
        log_warning("refusing clients at the limit of %zu connections (--max-connections)",
                    limit->most);
    }
    limit->warned = full || (limit->warned && limit->taken >= limit->most / 2);
    return !full;
}

static void unlist(struct connection_slot *slot)
{
    if (slot->queue) {
        TAILQ_REMOVE(&slot->queue->list, slot, link);
        slot->queue->count--;
        slot->queue = NULL;
    }
}

bool connection_slot_take(struct connection_slot *slot, struct connection_limit *limit,
                          void (*evict)(void *owner), void *owner)
{
    if (!connection_limit_has_room(limit)) {
        return false;
    }
    if (limit->taken >= limit->most) {
        struct connection_slot *idlest = next_to_evict(limit);

        log_debug("closing a connection: it has made no authorised request, and a new one needs "
                  "its place (--max-connections)");
        connection_slot_release(idlest);
        idlest->evict(idlest->owner);
    }
    *slot = (struct connection_slot){.limit = limit, .evict = evict, .owner = owner};
    limit->taken++;
    connection_slot_update(slot, CONNECTION_SILENT);
    return true;
}

void connection_slot_release(struct connection_slot *slot)
{
    if (slot->limit) {
        unlist(slot);
        slot->limit->taken--;
        slot->limit = NULL;
    }
}

void connection_slot_update(struct connection_slot *slot, enum connection_activity use)
{
    unlist(slot);
    if (slot->limit && use != CONNECTION_BUSY) {
        slot->queue = use == CONNECTION_SENDING ? &slot->limit->sending : &slot->limit->silent;
        TAILQ_INSERT_TAIL(&slot->queue->list, slot, link);
        slot->queue->count++;
    }
}

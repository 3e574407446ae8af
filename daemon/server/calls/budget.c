#include "daemon/server/calls/budget.h"

#include "daemon/base/size.h"
#include "daemon/server/server.h"

static size_t less(size_t size, size_t amount)
{
    return size - size_min(size, amount);
}

size_t budget_for_request(const struct server *server, const struct holdings *holdings)
{
    const struct config *config = server->config;
    size_t for_replies = size_min(config->max_message_bytes, config->max_memory_bytes / 4);
    size_t room = less(server_memory_left(server), less(for_replies, server->replies.used));

    return holdings ? less(room, holdings->requests + holdings->replies) : room;
}

/* A client's requests do not count against their own replies. */
size_t budget_for_reply(const struct server *server, const struct holdings *holdings)
{
    return less(server_memory_left(server), holdings ? holdings->replies : 0);
}

opd_status budget_refusal(const struct server *server, const struct holdings *holdings,
                          size_t wanted, size_t for_anybody, opd_error *error)
{
    if (!holdings || holdings->requests + holdings->replies == 0 ||
        slot_cost(wanted) > for_anybody) {
        return server_memory_refusal(server, error);
    }
    return OPD_FAIL(error, OPD_OVERLOADED,
                    "this connection's requests and replies hold %zu bytes, which is its share of "
                    "the budget of %zu (--max-memory-bytes); read replies before sending more",
                    holdings->requests + holdings->replies, server->config->max_memory_bytes);
}

/* How the memory for requests and replies is shared among clients.
 *
 * Whatever a client holds already, it must leave as much free. So one that is alone gets about half
 * of the budget, two get a third each, and there is room for a newcomer. Requests also leave room
 * for replies, without which a full budget would drain only through refusals. */
#ifndef SERVER_CALLS_BUDGET_H
#define SERVER_CALLS_BUDGET_H

#include <opd/types.h>

struct server;

/* What one client holds. Its members are payers of slots. */
struct holdings {
    size_t requests;
    size_t replies;
};

/* How much more a client may take. `holdings` may be NULL. */
size_t budget_for_request(const struct server *server, const struct holdings *holdings);
size_t budget_for_reply(const struct server *server, const struct holdings *holdings);

/* Says whether the client's share or the whole budget is short, given what anybody could take.
 * Returns OPD_OVERLOADED. */
opd_status budget_refusal(const struct server *server, const struct holdings *holdings,
                          size_t wanted, size_t for_anybody, opd_error *error);

#endif

/* The memory for requests and replies (--max-memory-bytes), and how clients share it.
 *
 * Whatever a client holds already, it must leave as much free. So one that is alone gets about half
 * of the budget, two get a third each, and there is room for a newcomer. Requests also leave room
 * for replies, without which a full budget would drain only through refusals. */
#ifndef SERVER_CORE_MEMORY_BUDGET_H
#define SERVER_CORE_MEMORY_BUDGET_H

#include "daemon/server/config/config.h"
#include "daemon/server/core/shared_memory.h"

struct memory_budget {
    const struct config *config;
    struct shm_pool requests;
    struct shm_pool replies;
};

/* What one client holds. Blocks are charged to its members. */
struct client_usage {
    size_t requests;
    size_t replies;
};

/* Call budget_fini() whatever the result. A zeroed budget takes that too. */
opd_status budget_init(struct memory_budget *budget, const struct config *config, opd_error *error);
void budget_fini(struct memory_budget *budget);

size_t budget_used(const struct memory_budget *budget);
size_t budget_left(const struct memory_budget *budget);

/* How much more a client may take. `usage` may be NULL. */
size_t budget_for_request(const struct memory_budget *budget, const struct client_usage *usage);
size_t budget_for_reply(const struct memory_budget *budget, const struct client_usage *usage);

/* Whether the machine and the cgroup have the memory for a message of this size. It is
 * OPD_OVERLOADED if other messages are in its way, and else OPD_TOO_LARGE. */
opd_status budget_check_memory(const struct memory_budget *budget, size_t size, opd_error *error);

/* Says whether the client's share or the whole budget is short, given what anybody could take.
 * Returns OPD_OVERLOADED. */
opd_status budget_refusal(const struct memory_budget *budget, const struct client_usage *usage,
                          size_t wanted, size_t for_anybody, opd_error *error);

/* Says that the whole budget is. Returns OPD_OVERLOADED. */
opd_status budget_exhausted(const struct memory_budget *budget, opd_error *error);

#endif

#include "daemon/server/core/memory_budget.h"

#include "daemon/base/memory.h"
#include "daemon/base/memory_limit.h"
#include "daemon/base/size.h"
#include "daemon/link/messages.h"
#include "proto/util/text.h"

opd_status budget_init(struct memory_budget *budget, const struct config *config, opd_error *error)
{
    /* Address space beyond the budget allows for gaps, and for the replies that may overdraw it. */
    size_t size = 2 * config->max_memory_bytes +
                  config_worker_count(config) * CONFIG_MAX_BATCH * LINK_MIN_REPLY_CAPACITY;

    *budget = (struct memory_budget){.config = config};
    if (shm_pool_init(&budget->requests, "opd-requests", size, false, error) ||
        shm_pool_init(&budget->replies, "opd-replies", size, true, error)) {
        error_append(error, "; --max-memory-bytes sets how much is needed");
        return error->status;
    }
    return OPD_OK;
}

void budget_fini(struct memory_budget *budget)
{
    shm_pool_fini(&budget->requests);
    shm_pool_fini(&budget->replies);
}

size_t budget_used(const struct memory_budget *budget)
{
    return budget->requests.used + budget->replies.used;
}

size_t budget_left(const struct memory_budget *budget)
{
    return size_subtract(budget->config->max_memory_bytes, budget_used(budget));
}

opd_status budget_exhausted(const struct memory_budget *budget, opd_error *error)
{
    return OPD_FAIL(error, OPD_OVERLOADED,
                    "requests and replies fill the budget of %zu bytes (--max-memory-bytes); retry "
                    "later",
                    budget->config->max_memory_bytes);
}

size_t budget_for_request(const struct memory_budget *budget, const struct client_usage *usage)
{
    const struct config *config = budget->config;
    size_t for_replies = size_min(config->max_message_bytes, config->max_memory_bytes / 4);
    size_t room =
        size_subtract(budget_left(budget), size_subtract(for_replies, budget->replies.used));

    return usage ? size_subtract(room, usage->requests + usage->replies) : room;
}

/* A client's requests do not count against their own replies. */
size_t budget_for_reply(const struct memory_budget *budget, const struct client_usage *usage)
{
    return size_subtract(budget_left(budget), usage ? usage->replies : 0);
}

opd_status budget_refusal(const struct memory_budget *budget, const struct client_usage *usage,
                          size_t wanted, size_t for_anybody, opd_error *error)
{
    if (!usage || usage->requests + usage->replies == 0 || shm_block_cost(wanted) > for_anybody) {
        return budget_exhausted(budget, error);
    }
    return OPD_FAIL(error, OPD_OVERLOADED,
                    "this connection's requests and replies hold %zu bytes, which is its share of "
                    "the budget of %zu (--max-memory-bytes); read replies before sending more",
                    usage->requests + usage->replies, budget->config->max_memory_bytes);
}

opd_status budget_check_memory(const struct memory_budget *budget, size_t size, opd_error *error)
{
    if (memory_fits(size)) {
        return OPD_OK;
    }
    size_t requests = shm_pool_footprint(&budget->requests);
    size_t available = size_add(memory_available(), requests - budget->requests.used);
    size_t at_best =
        size_add(available, budget->requests.used + shm_pool_footprint(&budget->replies));

    if (size <= available) {
        return OPD_OK;
    }
    return OPD_FAIL(error, size <= at_best ? OPD_OVERLOADED : OPD_TOO_LARGE,
                    "the message needs %zu bytes of memory, and %zu are free of the %zu that the "
                    "machine or the cgroup allows",
                    size, available, memory_limit());
}

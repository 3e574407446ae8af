#include "daemon/server/scheduler/circuit_breaker.h"

#include <stdio.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"

enum {
    MAX_CRASHES = 6, /* three requests, since each is tried twice */
    WINDOW_S = 60,   /* not counting the time that the fatal jobs took */
};

opd_status breaker_count_crash(struct circuit_breaker *breaker, const struct fatal_job *job,
                               opd_error *error)
{
    breaker->since_ns += job->ended_ns - job->started_ns;
    if (breaker->count == 0 ||
        job->ended_ns - breaker->since_ns > (int64_t)WINDOW_S * NS_PER_SECOND) {
        *breaker = (struct circuit_breaker){.since_ns = job->ended_ns};
    }
    if (++breaker->count < MAX_CRASHES) {
        return OPD_OK;
    }
    breaker->count = 0;
    return OPD_FAIL(error, OPD_WORKER_CRASHED,
                    "its requests ended %d workers, the last with %s, so it rests for %zu ms "
                    "(--cool-down-ms)",
                    MAX_CRASHES, job->how, job->cool_down_ms);
}

static bool is_named(const struct operator_breaker *item, const char *op)
{
    return strncmp(item->op, op, sizeof item->op - 1) == 0;
}

static struct operator_breaker *find_or_add(struct operator_breakers *breakers, const char *op)
{
    struct operator_breaker *oldest = breakers->items;

    for (size_t i = 0; i < OPERATOR_BREAKERS; i++) {
        struct operator_breaker *item = &breakers->items[i];

        if (is_named(item, op)) {
            return item;
        }
        oldest = item->crashed_ns < oldest->crashed_ns ? item : oldest;
    }
    *oldest = (struct operator_breaker){0};
    (void)snprintf(oldest->op, sizeof oldest->op, "%s", op);
    return oldest;
}

opd_status operator_breakers_count(struct operator_breakers *breakers, const char *op,
                                   const struct fatal_job *job, opd_error *error)
{
    struct operator_breaker *item = find_or_add(breakers, op);
    opd_error cause;

    item->crashed_ns = job->ended_ns;
    if (job->ended_ns < item->cool_until_ns ||
        breaker_count_crash(&item->breaker, job, &cause) == OPD_OK) {
        return OPD_OK;
    }
    item->cool_until_ns = job->ended_ns + (int64_t)job->cool_down_ms * NS_PER_MS;
    opd_error_set(&item->refusal, OPD_UNAVAILABLE, "operator \"%s\" failed: %s", item->op,
                  cause.message);
    log_error("%s", item->refusal.message);
    *error = item->refusal;
    return error->status;
}

opd_status operator_breakers_check(const struct operator_breakers *breakers, const char *op,
                                   int64_t now_ns, opd_error *error)
{
    for (size_t i = 0; i < OPERATOR_BREAKERS; i++) {
        const struct operator_breaker *item = &breakers->items[i];

        if (now_ns < item->cool_until_ns && is_named(item, op)) {
            *error = item->refusal;
            return error->status;
        }
    }
    return OPD_OK;
}

#include "daemon/server/workers/strikes.h"

#include <stdio.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"

enum {
    MAX_STRIKES = 6, /* three requests, since each is tried twice */
    WINDOW_S = 60,   /* not counting the time that the fatal jobs took */
};

bool strikes_add(struct strikes *strikes, const struct strike *strike, opd_error *cause)
{
    strikes->since_ns += strike->ended_ns - strike->started_ns;
    if (strikes->count == 0 ||
        strike->ended_ns - strikes->since_ns > (int64_t)WINDOW_S * NS_PER_SECOND) {
        *strikes = (struct strikes){.since_ns = strike->ended_ns};
    }
    if (++strikes->count < MAX_STRIKES) {
        return false;
    }
    strikes->count = 0;
    opd_error_set(cause, OPD_WORKER_CRASHED,
                  "its requests ended %d workers, the last with %s, so it rests for %zu ms "
                  "(--cool-down-ms)",
                  MAX_STRIKES, strike->how, strike->cool_down_ms);
    return true;
}

static bool is_named(const struct culprit *culprit, const char *op)
{
    return strncmp(culprit->op, op, sizeof culprit->op - 1) == 0;
}

static struct culprit *find_or_add(struct culprits *culprits, const char *op)
{
    struct culprit *oldest = culprits->items;

    for (size_t i = 0; i < CULPRITS_MAX; i++) {
        struct culprit *culprit = &culprits->items[i];

        if (is_named(culprit, op)) {
            return culprit;
        }
        oldest = culprit->struck_ns < oldest->struck_ns ? culprit : oldest;
    }
    *oldest = (struct culprit){0};
    (void)snprintf(oldest->op, sizeof oldest->op, "%s", op);
    return oldest;
}

bool culprits_strike(struct culprits *culprits, const char *op, const struct strike *strike)
{
    struct culprit *culprit = find_or_add(culprits, op);
    opd_error cause;

    culprit->struck_ns = strike->ended_ns;
    if (strike->ended_ns < culprit->cool_until_ns ||
        !strikes_add(&culprit->strikes, strike, &cause)) {
        return false;
    }
    culprit->cool_until_ns = strike->ended_ns + (int64_t)strike->cool_down_ms * NS_PER_MS;
    opd_error_set(&culprit->refusal, OPD_UNAVAILABLE, "operator \"%s\" failed: %s", culprit->op,
                  cause.message);
    log_error("%s", culprit->refusal.message);
    return true;
}

opd_status culprits_check(const struct culprits *culprits, const char *op, int64_t now_ns,
                          opd_error *error)
{
    for (size_t i = 0; i < CULPRITS_MAX; i++) {
        const struct culprit *culprit = &culprits->items[i];

        if (now_ns < culprit->cool_until_ns && is_named(culprit, op)) {
            *error = culprit->refusal;
            return error->status;
        }
    }
    return OPD_OK;
}

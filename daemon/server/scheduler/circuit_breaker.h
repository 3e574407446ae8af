/* Counts the workers that a model's or an operator's requests end, so that a client cannot keep the
 * workers down by repeating one. After too many, its requests are refused for a cool-down. */
#ifndef SERVER_SCHEDULER_CIRCUIT_BREAKER_H
#define SERVER_SCHEDULER_CIRCUIT_BREAKER_H

#include <opd/types.h>

enum {
    OPERATOR_BREAKERS = 16, /* beyond that, the one that ended a worker longest ago is forgotten */
};

/* All of these are ready when zeroed. */
struct circuit_breaker {
    unsigned count;
    int64_t since_ns;
};

struct operator_breaker {
    char op[128];
    struct circuit_breaker breaker;
    int64_t crashed_ns;
    int64_t cool_until_ns;
    opd_error refusal;
};

struct operator_breakers {
    struct operator_breaker items[OPERATOR_BREAKERS];
};

/* A job that ended its worker. */
struct fatal_job {
    int64_t started_ns;
    int64_t ended_ns;
    const char *how;
    size_t cool_down_ms;
};

/* Fails if that is one too many, and the count then starts again. */
opd_status breaker_count_crash(struct circuit_breaker *breaker, const struct fatal_job *job,
                               opd_error *error);

/* Fails if the operator begins to cool down. */
opd_status operator_breakers_count(struct operator_breakers *breakers, const char *op,
                                   const struct fatal_job *job, opd_error *error);

/* Fails while it does. */
opd_status operator_breakers_check(const struct operator_breakers *breakers, const char *op,
                                   int64_t now_ns, opd_error *error);

#endif

/* Counts the workers that a model's or an operator's requests end, so that a client cannot keep the
 * workers down by repeating one. placement.c rests models; operators rest here. */
#ifndef SERVER_WORKERS_STRIKES_H
#define SERVER_WORKERS_STRIKES_H

#include <opd/types.h>

enum {
    CULPRITS_MAX = 16, /* beyond that, the one that struck longest ago is forgotten */
};

/* All of these are ready when zeroed. */
struct strikes {
    unsigned count;
    int64_t since_ns;
};

struct culprit {
    char op[128];
    struct strikes strikes;
    int64_t struck_ns;
    int64_t cool_until_ns;
    opd_error refusal;
};

struct culprits {
    struct culprit items[CULPRITS_MAX];
};

/* A job that ended its worker. */
struct strike {
    int64_t started_ns;
    int64_t ended_ns;
    const char *how;
    size_t cool_down_ms;
};

/* True if that is one too many. It then says why in `cause`, and the count starts again. */
bool strikes_add(struct strikes *strikes, const struct strike *strike, opd_error *cause);

/* True if the operator begins to cool down. */
bool culprits_strike(struct culprits *culprits, const char *op, const struct strike *strike);

/* Fails while it does. */
opd_status culprits_check(const struct culprits *culprits, const char *op, int64_t now_ns,
                          opd_error *error);

#endif

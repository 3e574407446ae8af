/* Chooses a kernel and layouts for every node, so that the whole graph costs least. */
#ifndef PLAN_SEARCH_H
#define PLAN_SEARCH_H

#include "daemon/engine/plan/choices.h"

struct decision {
    const struct candidate *candidate; /* NULL unless a region ends at this node */
    struct order order;
    int *placements; /* per input that is no constant: the one that is read */
};

struct solution {
    struct decision *decisions;          /* by node index */
    const struct placements *placements; /* by value id */
    int *outgoing;                       /* by value id: what is made for its scatter, or -1 */
    double cost;
};

/* All that the solution points to lives in `pool`. With `like`, which gives by node index the
 * candidate that starts there in another copy of the graph, only those kernels are considered. */
opd_status search(const struct plan_problem *problem, const struct candidate *const *like,
                  struct pool *pool, struct solution *solution, opd_error *error);

#endif

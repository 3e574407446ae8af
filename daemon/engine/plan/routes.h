/* How a value gets from the placements that it has to one that somebody needs, and at what cost. */
#ifndef PLAN_ROUTES_H
#define PLAN_ROUTES_H

#include "daemon/engine/plan/space.h"

/* What a choice asks of one input. */
struct demand {
    const struct value *value;
    size_t operand;
    size_t node; /* the index of the node at which it is settled */
    struct need need;
    unsigned storages;
    double surcharge; /* for a strided operand that is read against its order */
    int target;       /* the placement to make, at the first of the storages; -1 if there is none */

    /* Among the first `examined` placements: those that serve at no cost, and at the surcharge. */
    uint32_t good;
    uint32_t surcharged;
    int examined;
};

/* Meets a demand from the placements in *present, adding any that it makes. Returns the cost, or
 * INFINITY, and sets *chosen. */
double route_demand(struct space *space, struct demand *demand, uint32_t *present, int *chosen);

/* The cost of handing a graph output over from these placements. Sets *made to one that it makes
 * for the purpose, or to -1. */
double route_output(struct space *space, const struct value *value, uint32_t present, int *made);

/* The most that one more placement of the value could save one reader. */
double route_bound(const struct policy *policy, const struct value *value);

/* The format in which an output with these strides leaves with no conversion, or OPD_FORMAT_NONE.
 */
opd_format delivery_format(const struct plan_problem *problem, const opd_value *value,
                           const int64_t *strides);

#endif

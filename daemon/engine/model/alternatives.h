/* Other kernels for a step of a finished plan. A rival computes the same nodes on the same tensors
 * as they lie, so tuning can change kernels and never formats. */
#ifndef TUNE_RIVALS_H
#define TUNE_RIVALS_H

#include "daemon/engine/plan/plan.h"
#include "daemon/engine/tune/tuning.h"

struct label {
    char text[384];
};

/* Names a kind of step by its operators, shapes and attributes, and a kernel with its plugin. */
struct label step_label(const struct step *step);
struct label kernel_label(const struct kernel *kernel);

/* Revisers for struct problem. The first takes a struct tuning, and applies its verdicts. */
opd_status revise_as_tuned(struct plan *plan, void *tuning, opd_error *error);

/* The second gives each step its rival number `round`, if it has one, and raises `rounds` to the
 * most rivals that a step has. */
struct contest {
    size_t round;
    size_t rounds;
};
opd_status revise_for_contest(struct plan *plan, void *contest, opd_error *error);

#endif

/* Other kernels for a step of a finished plan. An alternative computes the same nodes on the same
 * tensors as they lie, so tuning can change kernels and never formats. */
#ifndef ENGINE_MODEL_ALTERNATIVES_H
#define ENGINE_MODEL_ALTERNATIVES_H

#include "daemon/engine/model/tuning_file.h"
#include "daemon/engine/plan/plan.h"

struct label {
    char text[384];
};

/* Names a kind of step by its operators, shapes and attributes, and a kernel with its plugin. */
struct label step_label(const struct step *step);
struct label kernel_label(const struct kernel *kernel);

struct kernel_choice {
    const struct tuning *tuning; /* whose records name each step's kernel; or NULL */
    size_t index;                /* without it, each step gets this alternative, if it has one */
    size_t count;                /* is raised to the most alternatives that a step has */
};

/* A hook for plan_make(), which takes a struct kernel_choice. */
opd_status use_alternatives(struct plan *plan, void *choice, opd_error *error);

#endif

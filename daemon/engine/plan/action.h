/* What a step can do, and one way to compute a region of nodes. */
#ifndef ENGINE_PLAN_ACTION_H
#define ENGINE_PLAN_ACTION_H

#include "daemon/engine/graph/kernel_call.h"
#include "daemon/engine/plan/policy.h"

enum action {
    ACTION_KERNEL,
    ACTION_VIEW,
    ACTION_PLACE,
    ACTION_MOVE,     /* to another layout or dtype, within one memory */
    ACTION_TRANSFER, /* the same bytes, to or from the device */
    ACTION_GATHER,
    ACTION_SCATTER,
};

struct candidate {
    enum action action; /* a kernel, a view or a place */
    const struct kernel *kernel;
    const opd_signature *signature;
    const opd_region *region;
    opd_dtype narrow; /* the policy's */
    unsigned storage; /* where it runs, and how it writes outputs that it can write either way */
    opd_estimate estimate;
    double cost; /* the estimate, and what the host must do around the call */
    struct candidate *next;
};

#endif

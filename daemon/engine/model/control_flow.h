/* If, Loop, Scan and SequenceMap, as they run: what each gives its subgraphs, and how often. */
#ifndef ENGINE_MODEL_CONTROL_FLOW_H
#define ENGINE_MODEL_CONTROL_FLOW_H

#include "daemon/engine/runtime/eager.h"

struct subgraph_runner {
    /* Runs a subgraph once, and gives a reference to each output. A failure sets none. */
    opd_status (*run)(struct subgraph_runner *runner, const struct subgraph *subgraph,
                      struct value *const *node_inputs, struct value *const *parameters,
                      struct value **outputs, opd_error *error);
    struct eager *eager;
    const struct run_options *options;
};

/* `outputs` are NULL at first. The caller releases them whatever the result. */
opd_status control_flow_apply(struct subgraph_runner *runner, const struct node *node,
                              struct value *const *inputs, struct value **outputs,
                              opd_error *error);

#endif

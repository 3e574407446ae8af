/* The operators on sequences and optional values, in terms of the plugins' operators. Planning and
 * running share them: a plan's backend adds nodes to its graph, and a run's computes at once. */
#ifndef ENGINE_GRAPH_SEQUENCE_H
#define ENGINE_GRAPH_SEQUENCE_H

#include "daemon/engine/graph/flow.h"

enum {
    MAX_SEQUENCE_LENGTH = 1 << 16
};

/* Whoever gets a value from a backend releases it. What makes one returns NULL after a failure. */
struct value_backend {
    const struct registry *registry;

    /* Applies a plugin's operator. Of `node`, which need not last, the inputs and outputs are only
     * counted. Its attributes do last. */
    opd_status (*apply)(struct value_backend *backend, const struct node *node,
                        struct value *const *inputs, struct value **outputs, opd_error *error);

    /* A copy of contiguous elements. */
    struct value *(*new_tensor)(struct value_backend *backend, const char *name,
                                const opd_tensor *elements, opd_error *error);

    /* With room for `count` items, which the caller sets, and gives a reference to. */
    struct value *(*new_sequence)(struct value_backend *backend, const char *name, size_t count,
                                  opd_error *error);

    /* Finds the elements of a value that an operator has among its value_inputs. */
    opd_status (*read)(struct value *value, opd_tensor *tensor, opd_error *error);

    void (*release)(struct value_backend *backend, struct value *value);
};

/* Computes a node of the host's that has no subgraph. */
opd_status sequence_apply(struct value_backend *backend, const struct node *node,
                          struct value *const *inputs, struct value **output, opd_error *error);

opd_status value_check_kind(const struct value *value, enum value_kind kind, opd_error *error);

/* Reads a tensor of one element, which is bool if `dtype` is, and else any index. */
opd_status value_read_scalar(const struct value_backend *backend, struct value *value,
                             opd_dtype dtype, int64_t *number, opd_error *error);

/* A tensor of one bool or int64, with a rank of 0 or 1. */
struct value *value_new_scalar(struct value_backend *backend, const char *name, opd_dtype dtype,
                               int rank, int64_t number, opd_error *error);

/* Makes a negative axis count from the end. */
opd_status axis_normalize(int64_t *axis, int rank, opd_error *error);

#endif

/* The windows of MaxPool and AveragePool, for their kernels of any dtype. */
#ifndef SIMD_POOL_POOL_H
#define SIMD_POOL_POOL_H

#include "plugins/simd/core/parallel_for.h"
#include "plugins/simd/core/window.h"

/* The taps of one output position on one axis. */
struct pool_span {
    int64_t first; /* the input position of the first that is inside */
    int64_t count;
    float divisor;
};

struct pool_plan {
    struct parallel_for work;
    struct window window;
    void *extra;
    struct pool_span spans[]; /* of each axis in turn */
};

#define pool_read_window LEVEL(pool_read_window)
opd_status pool_read_window(struct window *window, const opd_node *node, opd_error *error);

/* Binds a struct pool_plan, with room for `extra` bytes. An item is one line of the output. */
#define pool_bind LEVEL(pool_bind)
opd_status pool_bind(opd_call *call, parallel_for_task *task, size_t extra, opd_error *error);

#endif

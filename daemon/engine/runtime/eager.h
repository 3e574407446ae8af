/* Computes nodes one by one on a run's heap, with no plan. Each gets the cheapest kernel for its
 * inputs as they lie, which takes about a microsecond, so sizes that never recur cost nothing. */
#ifndef ENGINE_RUNTIME_EAGER_H
#define ENGINE_RUNTIME_EAGER_H

#include "daemon/engine/graph/sequence.h"
#include "daemon/engine/runtime/heap.h"
#include "daemon/engine/runtime/run_log.h"

enum {
    EAGER_SCRATCH_BYTES = 6 << 10
};

struct eager {
    struct value_backend backend;
    struct heap heap;
    const opd_host *host;
    opd_host single; /* the same, without its threads */
    struct policy policy;
    struct run_log *log;
    bool strict;
    /* Zero between nodes. Each node's pool starts here, and seldom needs more. */
    _Alignas(max_align_t) char scratch[EAGER_SCRATCH_BYTES];
    /* An input of the next node that no other node reads, so that a kernel may overwrite it. */
    struct value *expiring;
};

/* `policy` is the model's, of which the device and the precision are for plans alone. */
void eager_init(struct eager *eager, const struct registry *registry, struct policy policy,
                size_t max_bytes, struct run_log *log, bool strict);

/* Pauses here if the run is asked to, and fails if it is cancelled. */
opd_status eager_checkpoint(opd_error *error);

/* Copies between tensors of one shape, as move_tensor() does. */
void eager_move(const struct eager *eager, const opd_tensor *to, const opd_tensor *from);

/* Channels-last if the tensor lies so, and else contiguous. */
struct order eager_order(const opd_tensor *tensor);

#endif

/* Copies between layouts, and casts, on the host's threads. */
#ifndef ENGINE_GRAPH_MOVE_H
#define ENGINE_GRAPH_MOVE_H

#include <opd/plugin.h>

#include "daemon/engine/graph/cast.h"
#include "proto/tensor/copy.h"

struct move {
    bool casts;
    union {
        struct copy copy;
        struct cast cast;
    };
    size_t parts; /* 0 for an empty tensor */
};

/* As copy_init() and copy_run(), or their like for a cast, within a run. */
void move_init(struct move *move, const opd_host *host, const opd_tensor *to,
               const opd_tensor *from);
void move_run(const struct move *move, const opd_host *host, void *to, const void *from);

/* Both, in one call and outside a run. */
void move_tensor(const opd_host *host, const opd_tensor *to, const opd_tensor *from);

#endif

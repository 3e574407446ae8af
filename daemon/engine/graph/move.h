/* Copies between layouts, and casts, on the host's threads. */
#ifndef ENGINE_MOVE_H
#define ENGINE_MOVE_H

#include <opd/plugin.h>

#include "proto/copy.h"

struct move {
    struct copy copy;
    size_t parts; /* 0 for an empty tensor */
};

/* As copy_init() and copy_run(). */
void move_init(struct move *move, const opd_host *host, const opd_tensor *to,
               const opd_tensor *from);
void move_run(const struct move *move, const opd_host *host, void *to, const void *from);

/* As cast_init() and cast_run(), within a run. */
void move_cast(const opd_host *host, const opd_tensor *to, const opd_tensor *from);

/* Either, in one call and outside a run. */
void move_tensor(const opd_host *host, const opd_tensor *to, const opd_tensor *from);

#endif

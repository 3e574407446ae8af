/* Runs a device's kernel on copies of the host's buffers, gaps and margins included, and brings all
 * of them back, so that every check of a CPU kernel applies. */
#ifndef TRIAL_MIRROR_H
#define TRIAL_MIRROR_H

#include "daemon/trial/buffer.h"

struct mirror {
    const struct buffer *buffer;
    void **data;        /* points into the buffer; on the device while the kernel runs */
    void **alias;       /* another such pointer with the same value, or NULL */
    uint32_t alignment; /* what the device's address of `data` has, and no more */

    char *memory; /* the rest is mirror_run()'s */
    char *start;
    void *host_data;
};

/* With `recorded`, and a driver that can, the call is recorded and then replayed. */
opd_status mirror_run(opd_call *call, struct mirror *mirrors, size_t count, bool recorded,
                      opd_error *error);

#endif

/* Runs a device's kernel on copies of the host's buffers, gaps and margins included, and brings all
 * of them back, so that every check of a CPU kernel applies. */
#ifndef CHECK_DEVICE_RUN_H
#define CHECK_DEVICE_RUN_H

#include "daemon/check/guarded_buffer.h"

struct device_copy {
    const struct guarded_buffer *buffer;
    void **data;        /* points into the buffer; on the device while the kernel runs */
    void **alias;       /* another such pointer with the same value, or NULL */
    uint32_t alignment; /* what the device's address of `data` has, and no more */

    char *memory; /* the rest is device_run()'s */
    char *start;
    void *host_data;
};

/* With `recorded`, and a driver that can, the call is recorded and then replayed. */
opd_status device_run(opd_call *call, struct device_copy *copies, size_t count, bool recorded,
                      opd_error *error);

#endif

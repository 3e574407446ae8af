/* Copies within the GPU: layout changes, casts, the parts of a Concat, and channel shuffles. */
#ifndef CUDNN_MOVE_H
#define CUDNN_MOVE_H

#include <opd/plugin.h>

/* As opd_driver.move. */
opd_status move_queue(void *stream, const opd_tensor *to, const opd_tensor *from, opd_error *error);

#endif

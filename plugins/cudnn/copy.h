/* Copies within the GPU: layout changes, casts, the parts of a Concat, and channel shuffles. */
#ifndef CUDNN_COPY_H
#define CUDNN_COPY_H

#include <opd/plugin.h>

/* As opd_driver.move. */
opd_status copy_queue(void *stream, const opd_tensor *to, const opd_tensor *from, opd_error *error);

#endif

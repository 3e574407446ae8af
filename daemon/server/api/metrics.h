/* The metrics, in Prometheus's text format. A label's value is the name of a model in the folder,
 * or a word of the daemon's own: never anything that a client sent. */
#ifndef SERVER_API_METRICS_H
#define SERVER_API_METRICS_H

#include "daemon/server/api/api_state.h"

/* `with_triton` adds Triton's nv_inference_* counters. After a success the caller frees *text. */
opd_status metrics_write(const struct api *api, bool with_triton, char **text, size_t *size,
                         opd_error *error);

#endif

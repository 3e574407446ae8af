/* Makes a model's inputs from a picture file, as a worker does for a request with that image. */
#ifndef QUANTIZE_PICTURES_H
#define QUANTIZE_PICTURES_H

#include <opd/plugin.h>

#include "daemon/base/pool.h"
#include "proto/messages/interface.h"

/* Gives a contiguous tensor for each input, from `pool`. The interface has the model's settings. */
opd_status picture_load_inputs(const opd_host *host, const struct interface *interface,
                               const char *path, struct pool *pool, opd_tensor **inputs,
                               opd_error *error);

#endif

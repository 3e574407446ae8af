/* Quantises one model with no daemon, for `opctl quantize`. */
#ifndef QUANTIZE_QUANTIZE_MODEL_H
#define QUANTIZE_QUANTIZE_MODEL_H

#include "daemon/engine/runtime/engine.h"
#include "proto/msgpack/pack.h"

/* The job is a file with one msgpack map. Its paths and patterns are bins that end in a NUL.
 *
 *     model         the reply to `describe`, from a daemon that has the model's settings
 *     pictures      the paths, in the order in which they are to be taken
 *     max_pictures  how many readable ones to take
 *     keep_float    patterns of the names of layers
 *     output        the path to write, and to overwrite with trials before
 *
 * The reply has the count `calibrated`, the indices `held_out`, `unreadable` [{index, message}],
 * `int8_layers`, and `float_layers` [{name, op, cause}]. */
opd_status quantize_model(struct engine *engine, const char *path, const char *job, FILE *progress,
                          struct pack *reply, opd_error *error);

#endif

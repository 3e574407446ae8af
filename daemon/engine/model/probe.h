/* Learns what a file does not say, by planning it at guessed shapes. */
#ifndef ENGINE_MODEL_PROBE_H
#define ENGINE_MODEL_PROBE_H

#include "daemon/engine/model/model.h"

/* Completes the model's interface: whether it batches, and which formats are free. Fails if the
 * model can run at no shape. Sets model->sample to inputs without data for one sample in the
 * preferred formats, or to NULL if none could be found. */
opd_status model_probe(struct model *model, opd_error *error);

#endif

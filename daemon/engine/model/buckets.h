/* The batch sizes that a model runs at. A device's plans are costly to bind and record, so it has
 * them for a few sizes only, and a batch between two is padded to the larger. */
#ifndef ENGINE_MODEL_BUCKETS_H
#define ENGINE_MODEL_BUCKETS_H

#include "daemon/engine/model/model.h"

/* The most samples that one run should have, given the plan for one. At least 1. */
int64_t longest_run(const struct engine *engine, const struct plan *single, int64_t max_batch);

/* The size at which a device runs this many samples, of at most `longest`. */
int64_t bucket_of(int64_t samples, int64_t longest);

/* Runs a model on zeros like `sample`, which packs its weights. With a device it does so for every
 * bucket up to model->max_batch, in the sample's formats, contiguous, and as for pictures. Before
 * the model is shared. */
opd_status model_warm(struct model *model, const opd_tensor *sample, opd_error *error);

/* The same for this one query alone. */
opd_status model_run_zeros(struct model *model, const struct query *query, opd_error *error);

#endif

/* Times a model's kernels against their alternatives, in place: caches and threads are then as they
 * are in a real run. Each round tries one alternative of every step at once. */
#ifndef TUNE_TUNE_H
#define TUNE_TUNE_H

#include "daemon/engine/model/model.h"

/* Runs one round, saves the model's tuning, and adds the keys of the reply to the open map. Round 0
 * forgets earlier records on these steps. */
opd_status tune_round(struct model *model, const struct query *query, size_t index,
                      struct pack *pack, opd_error *error);

#endif

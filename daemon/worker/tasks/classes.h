/* The best scores of each sample, for `top_k`. */
#ifndef WORKER_CLASSES_H
#define WORKER_CLASSES_H

#include "proto/pack.h"

/* The classes of a sample: axis 0 is the samples, and the others count as flattened. */
int64_t classes_count(const opd_tensor *scores);

/* Adds a list for each sample to the open map, for scores at any alignment. Ties go to the lowest
 * index, and NaN ranks last. Scores with no data only take their room. `labels` is NULL or has an
 * entry for each class. False: out of memory. */
bool classes_pack(const opd_tensor *scores, int64_t top_k, const char *const *labels,
                  struct pack *pack, const char *key);

#endif

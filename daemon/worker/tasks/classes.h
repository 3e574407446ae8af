/* The best scores of each sample, for `top_k`. */
#ifndef WORKER_TASKS_CLASSES_H
#define WORKER_TASKS_CLASSES_H

#include "proto/msgpack/pack.h"

/* The classes of a sample: axis 0 is the samples, and the others count as flattened. */
int64_t classes_count(const opd_tensor *scores);

/* Adds a list for each sample to `pack`, for scores at any alignment. Ties go to the lowest
 * index, and NaN ranks last. Classes past the labels
 * have none. */
void classes_pack(const opd_tensor *scores, int64_t top_k, const char *const *labels,
                  size_t label_count, struct pack *pack, const char *key);

#endif

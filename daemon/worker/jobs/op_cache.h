/* The one-node models behind run_op. They are kept, so that a repeated request finds its plan. */
#ifndef WORKER_JOBS_OP_CACHE_H
#define WORKER_JOBS_OP_CACHE_H

#include <pthread.h>

#include "daemon/engine/model/model.h"

struct op_entry {
    struct model *model;
    msgpack_sbuffer key;
    size_t bytes;
    size_t references; /* the jobs that use it, and the cache until it is evicted */
    struct op_entry *next;
};

/* Zeroed but for its lock, it is empty and ready. Any thread may call. */
struct op_cache {
    pthread_mutex_t lock;
    struct map by_key;
    struct op_entry *oldest;
    struct op_entry *newest;
    size_t bytes;
};

/* The model's inputs are the request's that are not nil. `entry` is NULL after a failure. */
opd_status op_cache_acquire(struct op_cache *cache, struct engine *engine,
                            const struct request *request, struct op_entry **entry,
                            opd_error *error);
void op_cache_release(struct op_cache *cache, struct op_entry *entry);

void op_cache_clear(struct op_cache *cache);

#endif

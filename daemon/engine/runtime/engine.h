/* What all the models of a worker share: kernels, threads, arenas, a device if it has one, and the
 * cache of plans. Between init and fini any thread may call, and any number of runs may be under
 * way, except that a device takes those of one thread at a time. */
#ifndef ENGINE_RUNTIME_ENGINE_H
#define ENGINE_RUNTIME_ENGINE_H

#include "daemon/engine/runtime/heap.h"
#include "daemon/engine/runtime/plan_cache.h"

enum {
    ENGINE_IDLE_SECONDS = 5 /* for which working memory is kept without being needed */
};

struct engine {
    const struct registry *registry;
    const opd_host *host;
    size_t max_bytes;    /* of one run's host memory, and of one folded tensor */
    size_t memory_limit; /* at its start */
    struct plan_cache plans;
    struct weight_cache *weight_cache; /* or NULL. The owner sets it before any model is made. */
    pthread_mutex_t arenas_lock;
    struct arena *arenas;  /* the idle ones, from the largest down */
    struct heap idle_heap; /* under the same lock: the spare blocks that the last heap left */
    int64_t idle_heap_ns;
    struct device_state device_state;
};

void engine_init(struct engine *engine, const struct registry *registry, size_t max_bytes);

/* Every model is freed before, and every run ended. */
void engine_fini(struct engine *engine);

/* Takes up the device that the registry has opened, before any model is made. */
opd_status engine_use_device(struct engine *engine, opd_error *error);

/* Refuses working memory past the limit, past what is available, or past what the device has. */
opd_status engine_check_size(struct engine *engine, const struct footprint *bytes,
                             opd_error *error);

/* Lends the context its working memory. Returning it twice does no harm. */
opd_status engine_lend_memory(struct engine *engine, struct context *context, opd_error *error);
void engine_return_memory(struct engine *engine, struct context *context);

/* A run's heap takes the idle blocks when it starts and leaves its own when it ends, since fresh
 * pages cost more than most of what is computed in them. */
void engine_swap_spares(struct engine *engine, struct heap *heap);

/* Evicts plans past the quotas, and frees idle arenas past `keep_bytes` in all, but not those that
 * a device's recordings from the load need. It also frees those that have long been too large. */
void engine_trim(struct engine *engine, size_t keep_bytes);

/* Gives back all that only made the next run quicker, but keeps the plans. */
void engine_trim_idle(struct engine *engine);

#endif

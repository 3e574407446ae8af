/* Keeps plans by key, and counts references to them. A plan never changes once it is made, and
 * lasts until its last reference goes, so eviction and unloading are safe while it runs.
 *
 * Any thread may call. Locks are taken in this order: the device's, a model's, the cache's, a
 * packing's. */
#ifndef ENGINE_RUNTIME_PLAN_CACHE_H
#define ENGINE_RUNTIME_PLAN_CACHE_H

#include <sys/queue.h>

#include "daemon/engine/runtime/context.h"

/* Plans, from the least recently used on. They leave when their bytes pass the quota. */
struct plan_queue {
    TAILQ_HEAD(, plan_entry) entries;
    size_t bytes;
    size_t quota;
};

struct plan_cache {
    pthread_mutex_t lock; /* recursive; it guards the queues, the sets' plans and idle contexts */
    struct plan_queue models;
    struct plan_queue operators;
    struct plan_queue pinned; /* has no quota */
};

/* One model's plans, and the weights that they share. Each plan keeps its set alive. */
struct plan_set {
    struct plan_cache *cache;
    atomic_size_t references;
    void (*destroy)(struct plan_set *set); /* frees the model */

    /* The model's lock, which is recursive. Making, binding and freeing a plan need it, since they
     * change the counts of constants and weights. Finding and running one do not. */
    pthread_mutex_t lock;
    struct weights weights;
    struct plan_queue *queue; /* for the plans that are added now; NULL once it is closed */
    struct plan_queue later;  /* for those of sizes that depend on the data, with its own quota */

    struct map by_key;
    LIST_HEAD(, plan_entry) entries;
};

/* Its quotas follow `working_bytes`, the worker's share of memory for runs. */
void plan_cache_init(struct plan_cache *cache, size_t working_bytes);

/* Evicts plans past the quotas. The most recent of each queue stays. Not under a model's lock. */
void plan_cache_trim(struct plan_cache *cache);

/* Frees the idle contexts of all plans. */
void plan_cache_free_contexts(struct plan_cache *cache);

/* Calls `visit` for each pinned plan that is bound. */
void plan_cache_visit_pinned(struct plan_cache *cache,
                             void (*visit)(const struct program *program, void *argument),
                             void *argument);

/* Its plans are pinned until the owner sets another queue. */
void plan_set_init(struct plan_set *set, struct plan_cache *cache,
                   void (*destroy)(struct plan_set *set));

/* Evicts all its plans and drops the owner's reference. It keeps no plan from then on. */
void plan_set_close(struct plan_set *set);

/* What its pinned plans take, without their packings. The others have the cache's quota. */
size_t plan_set_bytes(struct plan_set *set);

/* A new reference to the plan with this key, or NULL. A hit counts as a use. */
const struct plan *plan_set_find(struct plan_set *set, const void *key, size_t key_bytes);

/* Evicts its later plans past their quota. */
void plan_set_trim(struct plan_set *set);

/* These two are called under the model's lock. The set takes a reference of its own. */
opd_status plan_set_add(const struct plan *plan, bool later, opd_error *error);
void plan_set_clear(struct plan_set *set);

/* A reference to an empty plan for the caller to fill, or NULL. The functions below take only plans
 * that come from here. */
struct plan *plan_new(struct plan_set *set, const void *key, size_t key_bytes);

const struct plan *plan_retain(const struct plan *plan);

/* Takes NULL. */
void plan_release(const struct plan *plan);

/* Gives the plan's program, which the first call makes. It lasts as long as the plan. */
opd_status plan_bind(const struct plan *plan, const struct program **program, opd_error *error);

/* Lends an idle context of the plan, or a new one. It holds a reference until it is returned. */
opd_status plan_take_context(const struct plan *plan, struct context **context, opd_error *error);
void plan_return_context(struct context *context);

/* A model was found batchable at a few sizes, but what it computes may depend on the size. This
 * checks that samples stay independent in `plan`, against `single`, the same plan for one sample.
 * A success is remembered. */
opd_status plan_check_separable(const struct plan *plan, const struct plan *single, int64_t samples,
                                opd_error *error);

#endif

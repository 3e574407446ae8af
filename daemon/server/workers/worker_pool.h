/* The table of workers. */
#ifndef SERVER_WORKERS_WORKER_POOL_H
#define SERVER_WORKERS_WORKER_POOL_H

#include "daemon/server/core/list.h"
#include "daemon/server/workers/worker.h"

struct worker_pool {
    struct worker_context shared;
    const struct worker_events *events; /* for each worker, with `owner` */
    void *owner;

    struct worker *workers[CONFIG_MAX_WORKERS]; /* those that serve, by id; NULL follows them */
    size_t count;
    struct worker *slots[CONFIG_MAX_WORKERS]; /* those and a rollout's, by slot, with gaps */
    size_t slot_count;
    struct worker *successor; /* of a rollout, until it serves; or NULL */
    uint64_t up;              /* the set of those that serve and are up */
    bool has_served;
    uint64_t changes; /* grows when a worker comes, goes, or gains or loses a model */
};

/* The worker in this slot or in the next that has one, or NULL. */
struct worker *worker_pool_from(const struct worker_pool *pool, size_t slot);

/* Those that serve, by id; and all, by slot. The body may free its worker. */
#define FOR_EACH_WORKER(item, pool)                                                                \
    FOR_EACH_LINKED(item, (pool)->workers[0], (pool)->workers[(item)->id + 1])
#define FOR_EACH_SLOT(item, pool)                                                                  \
    FOR_EACH_LINKED(item, worker_pool_from(pool, 0), worker_pool_from(pool, (item)->slot + 1))

/* In a free slot. NULL if there is none, or no memory. */
struct worker *worker_pool_add(struct worker_pool *pool, enum worker_kind kind, const char *address,
                               unsigned id);
void worker_pool_remove(struct worker_pool *pool, struct worker *worker);

/* Brings every `same_plugins` up to date, after this worker's hello. */
void worker_pool_compare_plugins(struct worker_pool *pool, struct worker *worker);

/* Whether one is up. */
bool worker_pool_has_worker(const struct worker_pool *pool);

/* Whether a local one is up, or likely to be soon. */
bool worker_pool_expects_local(const struct worker_pool *pool);

/* Whether the local workers have had their first chance to say what plugins they have. */
bool worker_pool_knows_ops(const struct worker_pool *pool);

#endif

/* Memory shared with the workers, and handed out in blocks.
 *
 * A pool is a sparse file of sealed size, so only touched pages cost anything. The lowest gap
 * that fits is always taken, which keeps steady traffic on the same warm pages. Free pages go back
 * to the system a chunk at a time, since a large reply's would stall the loop for many
 * milliseconds. */
#ifndef SERVER_CORE_SHARED_MEMORY_H
#define SERVER_CORE_SHARED_MEMORY_H

#include <opd/types.h>
#include <sys/queue.h>

enum {
    SHM_PAGE = 4096,
    SHM_CHUNK = 2 << 20,
    SHM_KEPT = 8 << 20, /* the most that shm_pool_trim() spares */
    SHM_WARM = 64 << 20,
};

struct shm_block {
    char *data;
    size_t offset;
    size_t size; /* whole pages */
    struct shm_pool *pool;
    unsigned holders; /* beside its owner */
    size_t *usage;    /* a count of bytes that includes this block's, or NULL */
    TAILQ_ENTRY(shm_block) link;
};

struct shm_pool {
    int descriptor;
    int worker_descriptor;
    char *base;
    size_t size;
    size_t used;
    size_t warm; /* free pages below this offset stay until a trim; the owner may lower it */

    uint64_t *dirty;  /* a bit for each chunk whose free pages are to go back */
    size_t dirty_end; /* past the last such chunk */
    bool untrimmed;   /* a block above SHM_KEPT was freed; the owner clears it */
    TAILQ_HEAD(shm_block_list, shm_block) blocks; /* by offset */
};

/* On failure there is nothing to finish. */
opd_status shm_pool_init(struct shm_pool *pool, const char *name, size_t size, bool workers_write,
                         opd_error *error);

/* All blocks must be free. A zeroed pool may be finished too. */
void shm_pool_fini(struct shm_pool *pool);

/* Marks the free pages above SHM_KEPT, or above `warm` if that is lower, to go back. */
void shm_pool_trim(struct shm_pool *pool);

/* Gives back the free pages of one marked chunk. False if there is none. */
bool shm_pool_release(struct shm_pool *pool);

/* The memory that it has, or will have once its blocks are written, free pages included. */
size_t shm_pool_footprint(const struct shm_pool *pool);

/* Stops charging any block to this count. */
void shm_pool_uncharge(struct shm_pool *pool, size_t *usage);

/* What a block of this size adds to `used`. */
size_t shm_block_cost(size_t size);

/* NULL if no gap fits. The contents are left from earlier use. */
struct shm_block *shm_block_new(struct shm_pool *pool, size_t size);
void shm_block_charge(struct shm_block *block, size_t *usage); /* takes NULL for either */
void shm_block_shrink(struct shm_block *block, size_t size);
void shm_block_free(struct shm_block *block); /* takes NULL */

/* Keeps the block until one more shm_block_free(). */
static inline struct shm_block *shm_block_hold(struct shm_block *block)
{
    block->holders++;
    return block;
}

#endif

#include "daemon/server/core/shared_memory.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/size.h"

/* A write seal would also forbid punching holes, so workers get a descriptor opened for reading. */
static int reopen_for_reading(int descriptor)
{
    char path[32];

    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return fchmod(descriptor, 0400) == 0 ? open(path, O_RDONLY | O_CLOEXEC) : -1;
}

opd_status shm_pool_init(struct shm_pool *pool, const char *name, size_t size, bool workers_write,
                         opd_error *error)
{
    int descriptor = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    int for_workers = -1;
    void *base = MAP_FAILED;

    size = shm_block_cost(size);
    uint64_t *dirty = calloc(size / SHM_CHUNK / 64 + 1, sizeof *dirty);
    if (dirty && descriptor >= 0 && ftruncate(descriptor, (off_t)size) == 0 &&
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
        for_workers =
            workers_write ? fcntl(descriptor, F_DUPFD_CLOEXEC, 0) : reopen_for_reading(descriptor);
    }
    if (for_workers >= 0) {
        base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, descriptor, 0);
    }
    if (base == MAP_FAILED) {
        opd_error_set(error, OPD_UNAVAILABLE, "cannot reserve %zu bytes of shared memory: %s", size,
                      strerror(errno));
        if (for_workers >= 0) {
            (void)close(for_workers);
        }
        if (descriptor >= 0) {
            (void)close(descriptor);
        }
        free(dirty);
        return OPD_UNAVAILABLE;
    }
    /* A core dump would fill every hole. */
    (void)madvise(base, size, MADV_DONTDUMP);
    *pool = (struct shm_pool){
        .descriptor = descriptor,
        .worker_descriptor = for_workers,
        .base = base,
        .size = size,
        .warm = SHM_WARM,
        .dirty = dirty,
    };
    TAILQ_INIT(&pool->blocks);
    return OPD_OK;
}

void shm_pool_fini(struct shm_pool *pool)
{
    assert(pool->used == 0);
    if (pool->base) {
        (void)munmap(pool->base, pool->size);
        (void)close(pool->worker_descriptor);
        (void)close(pool->descriptor);
        free(pool->dirty);
        pool->base = NULL;
    }
}

static uint64_t chunk_bit(size_t chunk)
{
    return (uint64_t)1 << chunk % 64;
}

static void mark(struct shm_pool *pool, size_t start, size_t end)
{
    for (size_t chunk = start / SHM_CHUNK; start < end && chunk * SHM_CHUNK < end; chunk++) {
        pool->dirty[chunk / 64] |= chunk_bit(chunk);
        pool->dirty_end = size_max(pool->dirty_end, chunk + 1);
    }
}

void shm_pool_trim(struct shm_pool *pool)
{
    /* Whatever was freed above `warm` is marked already. */
    mark(pool, SHM_KEPT, size_min(pool->warm, pool->size));
}

static void punch(const struct shm_pool *pool, size_t start, size_t end)
{
    if (start < end) {
        (void)fallocate(pool->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)start,
                        (off_t)(end - start));
    }
}

/* From the top, since the lowest pages are the first to be used again. */
bool shm_pool_release(struct shm_pool *pool)
{
    size_t chunk;

    do {
        if (pool->dirty_end == 0) {
            return false;
        }
        chunk = --pool->dirty_end;
    } while (!(pool->dirty[chunk / 64] & chunk_bit(chunk)));
    pool->dirty[chunk / 64] &= ~chunk_bit(chunk);

    size_t start = chunk * SHM_CHUNK;
    size_t end = size_min(start + SHM_CHUNK, pool->size);
    for (const struct shm_block *block = TAILQ_FIRST(&pool->blocks); block && block->offset < end;
         block = TAILQ_NEXT(block, link)) {
        punch(pool, start, block->offset);
        start = size_max(start, block->offset + block->size);
    }
    punch(pool, start, end);
    return true;
}

size_t shm_pool_footprint(const struct shm_pool *pool)
{
    struct stat status = {0};

    (void)fstat(pool->descriptor, &status);
    return size_max((size_t)status.st_blocks * S_BLKSIZE, pool->used);
}

size_t shm_block_cost(size_t size)
{
    return size_align(size_max(size, 1), SHM_PAGE);
}

struct shm_block *shm_block_new(struct shm_pool *pool, size_t size)
{
    struct shm_block *next = TAILQ_FIRST(&pool->blocks);
    size_t offset = 0;

    size = shm_block_cost(size);
    for (; next && next->offset - offset < size; next = TAILQ_NEXT(next, link)) {
        offset = next->offset + next->size;
    }
    /* The last page stays free, so that a kernel may read a little past any block. */
    if (size_add(offset, size) >= pool->size) {
        return NULL;
    }
    struct shm_block *block = malloc(sizeof *block);
    if (!block) {
        return NULL;
    }
    *block = (struct shm_block){
        .data = pool->base + offset,
        .offset = offset,
        .size = size,
        .pool = pool,
    };
    if (next) {
        TAILQ_INSERT_BEFORE(next, block, link);
    } else {
        TAILQ_INSERT_TAIL(&pool->blocks, block, link);
    }
    pool->used += size;
    return block;
}

void shm_block_charge(struct shm_block *block, size_t *usage)
{
    if (!block) {
        return;
    }
    if (block->usage) {
        *block->usage -= block->size;
    }
    block->usage = usage;
    if (usage) {
        *usage += block->size;
    }
}

void shm_pool_uncharge(struct shm_pool *pool, size_t *usage)
{
    for (struct shm_block *block = TAILQ_FIRST(&pool->blocks); block && *usage > 0;
         block = TAILQ_NEXT(block, link)) {
        if (block->usage == usage) {
            shm_block_charge(block, NULL);
        }
    }
}

static void cut(struct shm_block *block, size_t size)
{
    struct shm_pool *pool = block->pool;
    size_t end = block->offset + block->size;

    mark(pool, size_max(block->offset + size, pool->warm), end);
    pool->untrimmed |= end > SHM_KEPT;
    if (block->usage) {
        *block->usage -= block->size - size;
    }
    pool->used -= block->size - size;
    block->size = size;
}

void shm_block_shrink(struct shm_block *block, size_t size)
{
    cut(block, size_min(shm_block_cost(size), block->size));
}

void shm_block_free(struct shm_block *block)
{
    if (block && block->holders-- == 0) {
        cut(block, 0);
        TAILQ_REMOVE(&block->pool->blocks, block, link);
        free(block);
    }
}

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/server/core/shared_memory.h"

enum {
    PAGES = 64,
    SLOTS = 24,
    MIB = 1 << 20
};

/* The first page of the lowest gap that fits, by brute force; -1 if there is none. */
static int lowest_gap(const bool *taken, int pages)
{
    int run = 0;

    for (int page = 0; page < PAGES - 1; page++) {
        run = taken[page] ? 0 : run + 1;
        if (run == pages) {
            return page + 1 - pages;
        }
    }
    return -1;
}

static void mark(bool *taken, const struct shm_block *block, bool value)
{
    for (size_t at = 0; block && at < block->size; at += SHM_PAGE) {
        taken[(block->offset + at) / SHM_PAGE] = value;
    }
}

static void slots_take_the_lowest_gap_that_fits(void **state)
{
    struct shm_block *blocks[SLOTS] = {0};
    bool taken[PAGES] = {0};
    struct shm_pool pool;
    unsigned seed = 1;

    (void)state;
    assert_int_equal(shm_pool_init(&pool, "test", PAGES * SHM_PAGE, true, NULL), OPD_OK);
    assert_null(shm_block_new(&pool, SIZE_MAX));
    for (int round = 0; round < 20000; round++) {
        struct shm_block **block = &blocks[rand_r(&seed) % SLOTS];
        size_t size = rand_r(&seed) % (9 * SHM_PAGE);
        size_t used = 0;

        mark(taken, *block, false);
        if (!*block) {
            int expected = lowest_gap(taken, (int)(shm_block_cost(size) / SHM_PAGE));

            *block = shm_block_new(&pool, size);
            assert_int_equal(*block ? (int)((*block)->offset / SHM_PAGE) : -1, expected);
            assert_true(!*block || (*block)->size >= size);
        } else if (size % 3 == 0) {
            shm_block_shrink(*block, size);
        } else {
            shm_block_free(*block);
            *block = NULL;
        }
        mark(taken, *block, true);
        for (int page = 0; page < PAGES; page++) {
            used += taken[page] * SHM_PAGE;
        }
        assert_int_equal(pool.used, used);
    }
    for (size_t i = 0; i < SLOTS; i++) {
        shm_block_free(blocks[i]);
    }
    shm_pool_fini(&pool);
}

static size_t resident(const struct shm_pool *pool)
{
    struct stat status = {0};

    assert_int_equal(fstat(pool->descriptor, &status), 0);
    return (size_t)status.st_blocks * 512;
}

static void release_all(struct shm_pool *pool)
{
    while (shm_pool_release(pool)) {
    }
}

static void releasing_spares_live_blocks_and_usage_counts_stay_exact(void **state)
{
    struct shm_block *blocks[SLOTS] = {0};
    size_t usage[2] = {0};
    struct shm_pool pool;
    unsigned seed = 1;

    (void)state;
    assert_int_equal(shm_pool_init(&pool, "test", 32 * MIB, true, NULL), OPD_OK);
    pool.warm = 0;
    for (int round = 0; round < 1000; round++) {
        int index = rand_r(&seed) % SLOTS;
        struct shm_block *block = blocks[index];

        if (!block) {
            block = blocks[index] = shm_block_new(&pool, rand_r(&seed) % (MIB / 2));
            shm_block_charge(block, &usage[index % 2]);
            memset(block->data, 1 + index, block->size);
        } else if (round % 3 == 0) {
            shm_block_shrink(block, block->size / 2);
        } else {
            assert_int_equal(block->data[0], 1 + index);
            assert_int_equal(block->data[block->size - 1], 1 + index);
            shm_block_free(block);
            blocks[index] = NULL;
        }
        assert_int_equal(usage[0] + usage[1], pool.used);
        if (round % 5 == 0) {
            release_all(&pool);
            assert_int_equal(resident(&pool), pool.used);
        }
    }
    shm_pool_uncharge(&pool, &usage[0]);
    assert_int_equal(usage[0], 0);
    for (size_t i = 0; i < SLOTS; i++) {
        shm_block_free(blocks[i]);
    }
    assert_int_equal(usage[0] | usage[1], 0);
    shm_pool_fini(&pool);
}

static void free_pages_go_back_and_others_stay(void **state)
{
    struct shm_pool pool;

    (void)state;
    assert_int_equal(shm_pool_init(&pool, "test", 2 * SHM_WARM, true, NULL), OPD_OK);
    struct shm_block *big = shm_block_new(&pool, SHM_WARM + 8 * MIB);
    struct shm_block *live = shm_block_new(&pool, 2 * MIB);
    assert_int_equal(resident(&pool), 0);
    memset(big->data, 1, big->size);
    memset(live->data, 2, live->size);

    shm_block_free(big);
    assert_true(shm_pool_release(&pool));
    assert_int_equal(resident(&pool), SHM_WARM + 10 * MIB - SHM_CHUNK);
    release_all(&pool);
    assert_int_equal(resident(&pool), SHM_WARM + 2 * MIB);
    assert_true(pool.untrimmed);
    shm_pool_trim(&pool);
    release_all(&pool);
    assert_int_equal(resident(&pool), SHM_KEPT + 2 * MIB);
    assert_int_equal(live->data[0], 2);
    assert_int_equal(live->data[live->size - 1], 2);
    shm_block_free(live);
    shm_pool_fini(&pool);
}

static void workers_write_only_where_allowed_and_never_resize(void **state)
{
    (void)state;
    for (int writable = 0; writable < 2; writable++) {
        struct shm_pool pool;

        assert_int_equal(shm_pool_init(&pool, "test", MIB, writable, NULL), OPD_OK);
        void *view = mmap(NULL, MIB, PROT_READ, MAP_SHARED, pool.worker_descriptor, 0);
        assert_ptr_not_equal(view, MAP_FAILED);
        assert_int_equal(mprotect(view, MIB, PROT_READ | PROT_WRITE) == 0, writable);
        assert_int_equal(ftruncate(pool.worker_descriptor, 0), -1);
        assert_int_equal(munmap(view, MIB), 0);
        shm_pool_fini(&pool);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(slots_take_the_lowest_gap_that_fits),
        cmocka_unit_test(releasing_spares_live_blocks_and_usage_counts_stay_exact),
        cmocka_unit_test(free_pages_go_back_and_others_stay),
        cmocka_unit_test(workers_write_only_where_allowed_and_never_resize),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

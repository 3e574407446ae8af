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

#include "daemon/server/calls/region.h"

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

static void mark(bool *taken, const struct slot *slot, bool value)
{
    for (size_t at = 0; slot && at < slot->size; at += REGION_PAGE) {
        taken[(slot->offset + at) / REGION_PAGE] = value;
    }
}

static void slots_take_the_lowest_gap_that_fits(void **state)
{
    struct slot *slots[SLOTS] = {0};
    bool taken[PAGES] = {0};
    struct region region;
    unsigned seed = 1;

    (void)state;
    assert_int_equal(region_init(&region, "test", PAGES * REGION_PAGE, true, NULL), OPD_OK);
    assert_null(slot_new(&region, SIZE_MAX));
    for (int round = 0; round < 20000; round++) {
        struct slot **slot = &slots[rand_r(&seed) % SLOTS];
        size_t size = rand_r(&seed) % (9 * REGION_PAGE);
        size_t used = 0;

        mark(taken, *slot, false);
        if (!*slot) {
            int expected = lowest_gap(taken, (int)(slot_cost(size) / REGION_PAGE));

            *slot = slot_new(&region, size);
            assert_int_equal(*slot ? (int)((*slot)->offset / REGION_PAGE) : -1, expected);
            assert_true(!*slot || (*slot)->size >= size);
        } else if (size % 3 == 0) {
            slot_shrink(*slot, size);
        } else {
            slot_free(*slot);
            *slot = NULL;
        }
        mark(taken, *slot, true);
        for (int page = 0; page < PAGES; page++) {
            used += taken[page] * REGION_PAGE;
        }
        assert_int_equal(region.used, used);
    }
    for (size_t i = 0; i < SLOTS; i++) {
        slot_free(slots[i]);
    }
    region_fini(&region);
}

static size_t resident(const struct region *region)
{
    struct stat status = {0};

    assert_int_equal(fstat(region->descriptor, &status), 0);
    return (size_t)status.st_blocks * 512;
}

static void sweep(struct region *region)
{
    while (region_sweep(region)) {
    }
}

static void sweeping_spares_live_slots_and_payers_stay_exact(void **state)
{
    struct slot *slots[SLOTS] = {0};
    size_t payers[2] = {0};
    struct region region;
    unsigned seed = 1;

    (void)state;
    assert_int_equal(region_init(&region, "test", 32 * MIB, true, NULL), OPD_OK);
    region.warm = 0;
    for (int round = 0; round < 1000; round++) {
        int index = rand_r(&seed) % SLOTS;
        struct slot *slot = slots[index];

        if (!slot) {
            slot = slots[index] = slot_new(&region, rand_r(&seed) % (MIB / 2));
            slot_charge(slot, &payers[index % 2]);
            memset(slot->data, 1 + index, slot->size);
        } else if (round % 3 == 0) {
            slot_shrink(slot, slot->size / 2);
        } else {
            assert_int_equal(slot->data[0], 1 + index);
            assert_int_equal(slot->data[slot->size - 1], 1 + index);
            slot_free(slot);
            slots[index] = NULL;
        }
        assert_int_equal(payers[0] + payers[1], region.used);
        if (round % 5 == 0) {
            sweep(&region);
            assert_int_equal(resident(&region), region.used);
        }
    }
    region_forgive(&region, &payers[0]);
    assert_int_equal(payers[0], 0);
    for (size_t i = 0; i < SLOTS; i++) {
        slot_free(slots[i]);
    }
    assert_int_equal(payers[0] | payers[1], 0);
    region_fini(&region);
}

static void free_pages_go_back_and_others_stay(void **state)
{
    struct region region;

    (void)state;
    assert_int_equal(region_init(&region, "test", 2 * REGION_WARM, true, NULL), OPD_OK);
    struct slot *big = slot_new(&region, REGION_WARM + 8 * MIB);
    struct slot *live = slot_new(&region, 2 * MIB);
    assert_int_equal(resident(&region), 0);
    memset(big->data, 1, big->size);
    memset(live->data, 2, live->size);

    slot_free(big);
    assert_true(region_sweep(&region));
    assert_int_equal(resident(&region), REGION_WARM + 10 * MIB - REGION_CHUNK);
    sweep(&region);
    assert_int_equal(resident(&region), REGION_WARM + 2 * MIB);
    assert_true(region.untrimmed);
    region_trim(&region);
    sweep(&region);
    assert_int_equal(resident(&region), REGION_KEPT + 2 * MIB);
    assert_int_equal(live->data[0], 2);
    assert_int_equal(live->data[live->size - 1], 2);
    slot_free(live);
    region_fini(&region);
}

static void workers_write_only_where_allowed_and_never_resize(void **state)
{
    (void)state;
    for (int writable = 0; writable < 2; writable++) {
        struct region region;

        assert_int_equal(region_init(&region, "test", MIB, writable, NULL), OPD_OK);
        void *view = mmap(NULL, MIB, PROT_READ, MAP_SHARED, region.worker_descriptor, 0);
        assert_ptr_not_equal(view, MAP_FAILED);
        assert_int_equal(mprotect(view, MIB, PROT_READ | PROT_WRITE) == 0, writable);
        assert_int_equal(ftruncate(region.worker_descriptor, 0), -1);
        assert_int_equal(munmap(view, MIB), 0);
        region_fini(&region);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(slots_take_the_lowest_gap_that_fits),
        cmocka_unit_test(sweeping_spares_live_slots_and_payers_stay_exact),
        cmocka_unit_test(free_pages_go_back_and_others_stay),
        cmocka_unit_test(workers_write_only_where_allowed_and_never_resize),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include <dirent.h>
#include <sys/stat.h>

#include "daemon/engine/runtime/weight_cache.h"
#include "proto/util/folder.h"

enum {
    KEYS = 24,
    UNIT = 4096,
    LIMIT = 40 * UNIT
};

static size_t folder_bytes(const char *path)
{
    DIR *folder = opendir(path);
    size_t bytes = 0;
    struct stat facts;

    assert_non_null(folder);
    for (const struct dirent *entry; (entry = readdir(folder));) {
        assert_int_equal(fstatat(dirfd(folder), entry->d_name, &facts, 0), 0);
        bytes += S_ISREG(facts.st_mode) ? (size_t)facts.st_size : 0;
    }
    assert_int_equal(closedir(folder), 0);
    return bytes;
}

static void the_cache_stays_bounded_and_keeps_what_is_in_use(void **state)
{
    static char data[8 * UNIT];
    char folder[] = "/tmp/opd-cache-XXXXXX";
    struct weight_mapping *held[KEYS] = {0};
    struct weight_cache cache;
    size_t held_bytes = 0;
    size_t refused = 0;
    unsigned seed = 1;

    (void)state;
    assert_non_null(mkdtemp(folder));
    weight_cache_init(&cache, folder, LIMIT);
    for (int round = 0; round < 500 + KEYS; round++) {
        int index = round < 500 ? rand_r(&seed) % KEYS : round - 500;
        struct digest key = {{1, (uint64_t)index}};
        size_t bytes = (size_t)(index % 8 + 1) * UNIT;

        memset(data, index, bytes);
        if (held[index]) {
            struct weight_mapping *again = weight_cache_find(&cache, &key);

            assert_non_null(again);
            assert_memory_equal(again->data, data, bytes);
            weight_cache_trim(&cache);
            assert_memory_equal(held[index]->data, data, bytes);
            weight_cache_unmap(&cache, again);
            weight_cache_unmap(&cache, held[index]);
            held[index] = NULL;
            held_bytes -= bytes;
        } else if (round < 500) {
            held[index] = weight_cache_add(&cache, &key, data, bytes);
            assert_true(held[index] || held_bytes + bytes >= LIMIT);
            held_bytes += held[index] ? bytes : 0;
            refused += !held[index];
        }
        assert_in_range(folder_bytes(cache.folder), held_bytes, LIMIT);
    }
    assert_true(refused > 0);
    tree_remove(folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_cache_stays_bounded_and_keeps_what_is_in_use),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

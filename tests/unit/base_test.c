#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>
#include <opd/plugin.h>

#include "daemon/base/cpu.h"
#include "daemon/base/map.h"
#include "daemon/base/memory.h"
#include "daemon/base/memory_limit.h"
#include "daemon/base/pool.h"
#include "daemon/base/size.h"
#include "proto/util/text.h"

static void map_agrees_with_an_array(void **state)
{
    enum {
        KEYS = 300
    };
    static int keys[KEYS];
    bool present[KEYS] = {false};
    struct map map = {0};
    uint64_t seed = 1;

    (void)state;
    for (int round = 0; round < 20000; round++) {
        seed = seed * 6364136223846793005U + 1;
        int i = (int)((seed >> 33) % KEYS);

        keys[i] = i;
        assert_ptr_equal(map_find(&map, &i, sizeof i), present[i] ? &keys[i] : NULL);
        present[i] = seed >> 63;
        if (present[i]) {
            assert_true(map_put(&map, &keys[i], sizeof i, &keys[i]));
        } else {
            map_remove(&map, &i, sizeof i);
        }
    }
    map_fini(&map);
}

static void allocators_refuse_sizes_that_overflow(void **state)
{
    struct pool pool = {0};

    (void)state;
    assert_null(pool_allocate(&pool, SIZE_MAX / 2 + 2, 2));
    assert_null(memory_allocate(SIZE_MAX - 8));
    pool_fini(&pool);
}

static void memory_is_aligned_and_padded(void **state)
{
    static const size_t sizes[] = {0, 1, 4096, (2 << 20) - 64, 5 << 20};
    size_t before = memory_balance();

    (void)state;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        char *memory = memory_allocate(sizes[i]);

        assert_non_null(memory);
        assert_int_equal((uintptr_t)memory % OPD_ALIGNMENT, 0);
        memset(memory, 1, sizes[i] + OPD_PADDING);
        memory_free(memory);
    }
    assert_int_equal(memory_balance(), before);
}

static void cgroups_limit_threads_and_memory(void **state)
{
    /* A name with no text is a folder. */
    static const char *const files[][2] = {
        {"a", NULL},
        {"a/cpu.max", "350000 100000\n"},
        {"a/b", NULL},
        {"a/b/cpu.max", "max 100000\n"},
        {"a/memory.max", "1600\n"},
        {"a/memory.current", "1000\n"},
        {"a/memory.stat", "anon 600\nfile 400\nshmem 100\ninactive_file 200\nactive_file 100\n"},
        {"a/b/memory.max", "1280\n"},
        {"a/b/memory.current", "100\n"},
        {"memory", NULL},
        {"memory/memory.limit_in_bytes", "9223372036854771712\n"},
        {"memory/x", NULL},
        {"memory/x/memory.limit_in_bytes", "3200\n"},
        {"memory/x/memory.usage_in_bytes", "3200\n"},
        {"memory/x/memory.stat", "active_file 7\ntotal_inactive_file 300\ntotal_active_file 200\n"},
        {"small", NULL},
        {"small/cpu.max", "20000 100000\n"},
        {"cpu", NULL},
        {"cpu/cpu.cfs_quota_us", "200000\n"},
        {"cpu/cpu.cfs_period_us", "100000\n"},
        {"inherits", "0::/a/b\n"},
        {"fraction", "0::/small\n"},
        {"legacy", "4:memory:/x/y\n3:cpuset:/x\n2:cpu,cpuacct:/seen/from/outside\n"},
        {"free", "4:memory:/\n3:cpuset:/\n0::/\n"},
    };
    char folder[] = "/tmp/opd-cgroup-XXXXXX";

    (void)state;
    assert_non_null(mkdtemp(folder));
    assert_int_equal(chdir(folder), 0);
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        if (!files[i][1]) {
            assert_int_equal(mkdir(files[i][0], 0700), 0);
            continue;
        }
        FILE *file = fopen(files[i][0], "w");
        assert_non_null(file);
        assert_true(fputs(files[i][1], file) >= 0);
        assert_int_equal(fclose(file), 0);
    }
    assert_int_equal(cpu_quota("inherits", "."), 3);
    assert_int_equal(cpu_quota("fraction", "."), 1);
    assert_int_equal(cpu_quota("legacy", "."), 2);
    assert_int_equal(cpu_quota("free", "."), SIZE_MAX);
    assert_int_equal(cpu_quota("missing", "."), SIZE_MAX);
    assert_int_equal(memory_cgroup_limit("inherits", "."), 1280);
    assert_int_equal(memory_cgroup_available("inherits", "."), 1600 - 700 - 100);
    assert_int_equal(memory_cgroup_limit("legacy", "."), 3200);
    assert_int_equal(memory_cgroup_available("legacy", "."), 500 - 200);
    assert_int_equal(memory_cgroup_limit("free", "."), SIZE_MAX);
    assert_int_equal(memory_cgroup_available("free", "."), SIZE_MAX);
    for (size_t i = COUNT_OF(files); i-- > 0;) {
        assert_int_equal(remove(files[i][0]), 0);
    }
    assert_int_equal(rmdir(folder), 0);
}

static void more_than_is_available_is_refused_once(void **state)
{
    opd_error error;

    (void)state;
    assert_null(memory_allocate(memory_available() + memory_limit()));
    assert_int_equal(FAIL_NO_MEMORY(&error), OPD_TOO_LARGE);
    assert_int_equal(FAIL_NO_MEMORY(&error), OPD_OVERLOADED);
}

static void escaping_keeps_text_and_disarms_the_rest(void **state)
{
    static const char text[] = "caf\xc3\xa9\n\x1b[2J\xff\xc2\x9b\xe2\x80\xae";
    char escaped[64];

    (void)state;
    text_escape(escaped, sizeof escaped, text, sizeof text - 1);
    assert_string_equal(escaped, "caf\xc3\xa9\\x0a\\x1b[2J\\xff\\xc2\\x9b\\xe2\\x80\\xae");
    text_escape(escaped, 5, text, sizeof text - 1);
    assert_string_equal(escaped, "caf");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(map_agrees_with_an_array),
        cmocka_unit_test(allocators_refuse_sizes_that_overflow),
        cmocka_unit_test(memory_is_aligned_and_padded),
        cmocka_unit_test(cgroups_limit_threads_and_memory),
        cmocka_unit_test(more_than_is_available_is_refused_once),
        cmocka_unit_test(escaping_keeps_text_and_disarms_the_rest),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

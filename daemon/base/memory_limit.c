#include "daemon/base/memory_limit.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/base/cgroup.h"
#include "daemon/base/size.h"

enum {
    RESERVE_SHARE = 16,
    MOST_RESERVE = 256 << 20,
};

/* Adds up the lines "KEY NUMBER" that have one of the keys, which end with NULL. */
static size_t sum_lines(const char *folder, const char *name, const char *const *keys)
{
    char path[PATH_MAX + 32];
    char line[128];
    size_t sum = 0;

    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) {
        return 0;
    }
    while (fgets(line, sizeof line, file)) {
        char *number = line;
        const char *word = strsep(&number, " ");

        for (const char *const *key = keys; number && *key; key++) {
            sum = size_add(sum, strcmp(word, *key) == 0 ? strtoull(number, NULL, 10) : 0);
        }
    }
    (void)fclose(file);
    return sum;
}

static size_t less_reserve(size_t unused, size_t limit)
{
    return size_subtract(unused, size_min(limit / RESERVE_SHARE, MOST_RESERVE));
}

static size_t folder_limit(const char *folder, bool unified)
{
    long long limit[2];

    cgroup_read_numbers(folder, unified ? "memory.max" : "memory.limit_in_bytes", limit);
    /* Version 1 says "none" with a number just below 2^63. */
    return limit[0] > 0 && limit[0] < LLONG_MAX / 2 ? (size_t)limit[0] : SIZE_MAX;
}

static size_t folder_available(const char *folder, bool unified)
{
    static const char *const reclaimable[2][4] = {
        {"total_active_file", "total_inactive_file"},
        {"active_file", "inactive_file", "slab_reclaimable"},
    };
    size_t limit = folder_limit(folder, unified);
    long long usage[2];

    if (limit == SIZE_MAX) {
        return SIZE_MAX;
    }
    cgroup_read_numbers(folder, unified ? "memory.current" : "memory.usage_in_bytes", usage);
    size_t held =
        size_subtract((size_t)usage[0], sum_lines(folder, "memory.stat", reclaimable[unified]));
    return less_reserve(size_subtract(limit, held), limit);
}

size_t memory_cgroup_limit(const char *membership, const char *mount)
{
    return cgroup_least(membership, mount, "memory", folder_limit);
}

size_t memory_cgroup_available(const char *membership, const char *mount)
{
    return cgroup_least(membership, mount, "memory", folder_available);
}

static size_t machine_limit(void)
{
    return size_multiply((size_t)sysconf(_SC_PHYS_PAGES), (size_t)getpagesize());
}

static size_t machine_available(void)
{
    size_t kib =
        sum_lines("/proc", "meminfo", (const char *[]){"MemAvailable:", "SwapFree:", NULL});

    /* Without /proc, only the machine's size is known. */
    return less_reserve(kib > 0 ? size_multiply(kib, 1024) : machine_limit(), machine_limit());
}

size_t memory_limit(void)
{
    return size_min(machine_limit(), memory_cgroup_limit(CGROUP_MEMBERSHIP, CGROUP_MOUNT));
}

size_t memory_available(void)
{
    return size_min(machine_available(), memory_cgroup_available(CGROUP_MEMBERSHIP, CGROUP_MOUNT));
}

size_t memory_kills(void)
{
    return sum_lines("/proc", "vmstat", (const char *[]){"oom_kill", NULL});
}

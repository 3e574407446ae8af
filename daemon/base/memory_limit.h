/* How much memory the machine and the cgroups allow. Each call reads the kernel's files anew, and
 * any thread may call. */
#ifndef BASE_MEMORY_LIMIT_H
#define BASE_MEMORY_LIMIT_H

#include <stddef.h>

/* The least of the machine's memory and the limits of this process's cgroup and its ancestors. */
size_t memory_limit(void);

/* How much more may be used now, whoever holds the rest. The page cache counts as free, and a
 * sixteenth of each limit, up to 256 MiB, is set aside for code and small allocations. */
size_t memory_available(void);

/* The cgroups' part of those two, with arguments as for cgroup_least(). */
size_t memory_cgroup_limit(const char *membership, const char *mount);
size_t memory_cgroup_available(const char *membership, const char *mount);

/* A count that grows whenever the kernel kills a process for lack of memory. */
size_t memory_kills(void);

#endif

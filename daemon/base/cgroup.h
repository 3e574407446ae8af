/* The limits of control groups, in both versions. */
#ifndef BASE_CGROUP_H
#define BASE_CGROUP_H

#include <stdbool.h>
#include <stddef.h>

#define CGROUP_MEMBERSHIP "/proc/self/cgroup"
#define CGROUP_MOUNT "/sys/fs/cgroup"

/* Reads one group's files. SIZE_MAX if they set no limit, or are missing. */
typedef size_t cgroup_measure(const char *folder, bool unified);

/* The least measure of the controller's groups that the file `membership` names, and of their
 * ancestors under `mount`; SIZE_MAX if there is none. */
size_t cgroup_least(const char *membership, const char *mount, const char *controller,
                    cgroup_measure *measure);

/* Reads up to two numbers. What is missing, or is "max", reads as 0. */
void cgroup_read_numbers(const char *folder, const char *name, long long numbers[2]);

#endif

/* The services lent to plugins: one thread pool, the allocator, the log, and facts of the CPU. */
#ifndef REGISTRY_HOST_H
#define REGISTRY_HOST_H

#include <opd/plugin.h>

/* With 0 threads, as many as affinity and cgroup quota allow. `masked` features are hidden. */
opd_status host_init(opd_host *host, size_t threads, uint64_t masked, opd_error *error);
void host_fini(opd_host *host);

/* The CPU's model, once a host exists. */
const char *cpu_name(void);

#endif

/* Tests a plugin's kernels in child processes, so that whatever they do ends in a report. */
#ifndef CHECK_SUBPROCESS_H
#define CHECK_SUBPROCESS_H

#include "daemon/check/suite.h"

/* Zeroed memory that children share with their parent. Ends the program when memory is short. */
void *shared_new(size_t count, size_t size);
void shared_free(void *memory, size_t count, size_t size);

/* Fills the subjects' results, which must be shared memory. The subjects are of one plugin and one
 * operator. This process must have one thread, as `host`, the registry's, has. Each child opens the
 * plugin's device 0, and it is a failure of this call if that cannot be done. */
opd_status subprocess_check(struct registry *registry, opd_host *host,
                            const struct subject *subjects, const struct generator *cases,
                            opd_error *error);

#endif

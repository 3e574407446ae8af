/* Runs an instance, and checks its outputs, its inputs and all the memory around them. */
#ifndef CHECK_VERIFY_H
#define CHECK_VERIFY_H

#include "daemon/check/instance.h"

/* A float may be off by `tolerance`, times one more than its size. Both tensors are contiguous. */
opd_status compare_contents(const opd_tensor *got, const opd_tensor *wanted, double tolerance,
                            opd_error *error);
double usual_tolerance(opd_dtype dtype);

/* Runs a bound call on the test's host 0 or 1, in round 0 or 1, and checks all that it touched. */
opd_status verify_instance(const struct kernel_test *test, struct kernel_instance *instance,
                           int host, int round, opd_error *error);

#endif

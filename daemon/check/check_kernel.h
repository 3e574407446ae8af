/* Takes a kernel through all its stages, and records the results. */
#ifndef CHECK_CHECK_KERNEL_H
#define CHECK_CHECK_KERNEL_H

#include "daemon/check/kernel_test.h"

/* Whether some operand may be held in this dtype. */
bool kernel_offers(const opd_kernel *kernel, opd_dtype precision);

void check_kernel(const struct kernel_test *test);

/* Lets one signature, on dense operands, compute the baseline of samples with no expected outputs.
 */
void check_kernel_baseline(const struct kernel_test *test, size_t signature, bool only_contiguous);

#endif

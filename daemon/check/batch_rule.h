/* Checks an operator's batch rule: wherever that says that samples stay apart, a sample on its
 * own must give its part of the batch's results. */
#ifndef CHECK_BATCH_RULE_H
#define CHECK_BATCH_RULE_H

#include "daemon/check/kernel_test.h"

/* Has some signature compute the outputs of a test's samples, if any takes them. */
typedef void baseline_finder(const void *context, struct kernel_test test);

/* Takes each axis in turn for the batch axis of the one node of a test's first sample. A false
 * claim is a failure of the signature that computed the lone sample. */
void batch_rule_check(const struct kernel_test *test, baseline_finder *find_baseline,
                      const void *context);

#endif

/* Reports failures, and traces each stage so that a crash can be explained. */
#ifndef CHECK_REPORT_H
#define CHECK_REPORT_H

#include "daemon/check/instance.h"

/* Notes a stage outside any kernel's. `trace` and `sample` may be NULL. */
void trace_stage(struct stage_trace *trace, const char *stage, const struct sample *sample);

/* Comes before each stage of the kernel. `stage` is a literal. */
void trace_instance(const struct kernel_test *test, const struct kernel_instance *instance,
                    const char *stage);
void report_failure(const struct kernel_test *test, struct kernel_instance *instance,
                    const opd_error *error);

#endif

/* Runs every generator against some kernels. */
#ifndef CHECK_SUITE_H
#define CHECK_SUITE_H

#include "daemon/check/kernel_test.h"
#include "daemon/check/sample_builder.h"

struct subject {
    struct subject *next;
    const struct kernel *kernel;      /* a usable one */
    struct signature_result *results; /* one for each signature */
};

struct suite_options {
    uint64_t seed;
    size_t rounds;

    /* For a subprocess alone, whose subjects are of one plugin and one operator. */
    struct stage_trace *trace;
    const struct generator *cases; /* ends with a zeroed entry */
};

/* The registry's host has one thread, and `threaded` more. Returns how many generators made no
 * valid sample. */
size_t suite_run(const struct registry *registry, const opd_host *threaded,
                 const struct suite_options *options, const struct subject *subjects);

/* Prints what was being tried. */
void suite_report_crash(void);

#endif

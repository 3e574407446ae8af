/* Runs every generator against some kernels. */
#ifndef TRIAL_SUITE_H
#define TRIAL_SUITE_H

#include "daemon/trial/generators.h"
#include "daemon/trial/trial.h"

struct subject {
    struct subject *next;
    const struct kernel *kernel; /* a usable one */
    struct tally *tallies;       /* one for each signature */
};

struct regimen {
    uint64_t seed;
    size_t rounds;

    /* For an inquest alone, whose subjects are of one plugin and one operator. */
    struct scene *scene;
    const struct generator *cases; /* ends with a zeroed entry */
};

/* The registry's host has one thread, and `threaded` more. Returns how many generators made no
 * valid sample. */
size_t suite_run(const struct registry *registry, const opd_host *threaded,
                 const struct regimen *regimen, const struct subject *subjects);

/* Prints what was being tried. */
void suite_report_crash(void);

#endif

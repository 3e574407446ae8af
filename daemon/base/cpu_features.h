/* The names of the OPD_CPU_ bits. */
#ifndef BASE_CPU_FEATURES_H
#define BASE_CPU_FEATURES_H

#include <opd/plugin.h>

/* The name of one OPD_CPU_ bit, or NULL past the last. */
const char *cpu_feature_name(uint64_t feature);

/* Reads names separated by commas. Masking a feature also masks those that build on it. */
opd_status cpu_mask_parse(const char *names, uint64_t *masked, opd_error *error);

#endif

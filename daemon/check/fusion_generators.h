/* Groups of nodes that kernels claim, as exporters write them. */
#ifndef CHECK_FUSION_GENERATORS_H
#define CHECK_FUSION_GENERATORS_H

#include "daemon/check/sample_builder.h"

/* Ends with a zeroed entry. A kernel that claims a new group of nodes needs one here. */
extern const struct generator fusion_generators[];

#endif

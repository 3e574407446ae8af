/* How well a detector's boxes in a lower precision match those in float32, over many pictures. */
#ifndef OPCTL_OUTPUT_BOX_AGREEMENT_H
#define OPCTL_OUTPUT_BOX_AGREEMENT_H

#include "client/opctl/util/json.h"

struct box_agreement {
    double min_score; /* set by the caller; all else starts at zero */
    int64_t boxes;    /* of float32, that score above it */
    int64_t matched;  /* of those */
    int64_t added;    /* that score above it in the lower precision, and match none */
    double overlaps;  /* sums over the matched ones */
    double score_errors;
};

/* The replies should go below min_score, so that a box whose score only slips past it is matched.
 */
void box_agreement_add(struct box_agreement *agreement, const opd_reply *full,
                       const opd_reply *reduced);

json_t *box_agreement_json(const struct box_agreement *agreement);
void box_agreement_print(const struct box_agreement *agreement, const char *precision);

#endif

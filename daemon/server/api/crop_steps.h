/* The steps of a pipeline that detects. The first gets the request's picture. Each other gets that
 * picture as the first has decoded it, with a region for each box of an earlier step, and its
 * results go into the `results` of those boxes. */
#ifndef SERVER_API_CROP_STEPS_H
#define SERVER_API_CROP_STEPS_H

#include "daemon/server/api/pipeline_state.h"

extern const struct pipeline_kind crop_steps;

#endif

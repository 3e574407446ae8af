/* The steps of an ensemble, each of which is one `infer` on the tensors that others have given. */
#ifndef SERVER_API_TENSOR_STEPS_H
#define SERVER_API_TENSOR_STEPS_H

#include "daemon/server/api/pipeline_state.h"

extern const struct pipeline_kind tensor_steps;

#endif

/* Whether a request fits a model, and whether two requests fit one run. */
#ifndef PROTO_MESSAGES_REQUEST_CHECK_H
#define PROTO_MESSAGES_REQUEST_CHECK_H

#include "proto/messages/interface.h"

/* Checks the names, dtypes and shapes of a request for a model, and its choice of outputs.
 * Sorts request->inputs into the model's order, and describes the tensors that its pictures make.
 */
opd_status interface_check(const struct interface *interface, struct request *request,
                           opd_error *error);

/* Whether `top_k` can rank an output of this shape: [N,C], and any further axes of size 1. */
bool shape_has_classes(int rank, const int64_t *shape);

/* For a checked request: the common size of axis 0 of its inputs, or -1 if they have none. */
int64_t request_samples(const struct request *request);

/* Whether two checked requests for one batchable model may share a run: they differ at most in
 * their number of samples, their layouts, and options that each reply can honour alone. */
bool requests_merge(const struct request *a, const struct request *b);

#endif

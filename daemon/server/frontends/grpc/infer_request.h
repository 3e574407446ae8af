/* Reads a ModelInferRequest. Its envelope, which is all but its tensors, goes to protobuf-c, and
 * the tensors stay where they are. Any thread may call these. */
#ifndef SERVER_FRONTENDS_GRPC_INFER_REQUEST_H
#define SERVER_FRONTENDS_GRPC_INFER_REQUEST_H

#include "daemon/server/frontends/grpc/schema.pb-c.h"
#include "daemon/server/frontends/oip/inference.h"

enum {
    LONGEST_ENVELOPE = 64 << 10, /* protobuf-c may take 150 times as much */
};

/* Pass *envelope to wire_free() once nothing uses the inference. */
opd_status infer_request_unpack(struct byte_span message, ProtobufCMessage **envelope,
                                opd_error *error);

/* For an inference whose body is that message, and which has noted its model. */
opd_status infer_request_read(struct inference *inference, const Oip__InferRequest *envelope,
                              opd_error *error);

#endif

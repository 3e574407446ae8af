/* The front end for the Open Inference Protocol over gRPC, on nghttp2 and protobuf-c (--grpc).
 *
 *     transport -> connection -> stream -> exchange -> services -> api
 *
 * All of it runs on the loop, but work that grows with a message's size goes to libuv's thread
 * pool. */
#ifndef SERVER_FRONTENDS_GRPC_FRONTEND_H
#define SERVER_FRONTENDS_GRPC_FRONTEND_H

#include "daemon/server/frontends/common/frontend.h"

extern const struct frontend_methods grpc_frontend;

#endif

/* The steps of an inference: read, translate, call, respond. */
#ifndef SERVER_FRONTENDS_GRPC_SERVE_INFER_H
#define SERVER_FRONTENDS_GRPC_SERVE_INFER_H

#include "daemon/server/frontends/grpc/exchange.h"

grpc_step grpc_serve_infer;

#endif

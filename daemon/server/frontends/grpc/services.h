/* The methods of the inference service and of the standard health service. */
#ifndef SERVER_FRONTENDS_GRPC_SERVICES_H
#define SERVER_FRONTENDS_GRPC_SERVICES_H

#include "daemon/server/frontends/grpc/exchange.h"

/* Fails with OPD_UNSUPPORTED. */
opd_status grpc_method_find(const char *path, const struct grpc_method **method, opd_error *error);

#endif

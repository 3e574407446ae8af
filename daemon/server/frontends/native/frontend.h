/* The front end for the native protocol, which is nng's REQ/REP with msgpack (--listen). */
#ifndef SERVER_FRONTENDS_NATIVE_FRONTEND_H
#define SERVER_FRONTENDS_NATIVE_FRONTEND_H

#include "daemon/server/frontends/common/frontend.h"

extern const struct frontend_methods native_frontend;

#endif

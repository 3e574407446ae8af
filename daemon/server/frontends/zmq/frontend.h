/* The front end for Frigate's ZeroMQ detector (--zmq).
 *
 *     router_socket -> session -> frigate -> api
 *
 * The daemon binds the socket as it does any other, and libzmq accepts on it. The protocol has no
 * token, so whoever can connect may use the detectors. */
#ifndef SERVER_FRONTENDS_ZMQ_FRONTEND_H
#define SERVER_FRONTENDS_ZMQ_FRONTEND_H

#include "daemon/server/frontends/common/frontend.h"

extern const struct frontend_methods zmq_frontend;

#endif

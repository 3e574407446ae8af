/* libzmq, which is loaded on demand so that only those who use --zmq need to install it. */
#ifndef SERVER_FRONTENDS_ZMQ_LIBRARY_H
#define SERVER_FRONTENDS_ZMQ_LIBRARY_H

#include <opd/types.h>
#include <zmq.h>

#define LIBZMQ_FUNCTIONS(X)                                                                        \
    X(bind)                                                                                        \
    X(close)                                                                                       \
    X(connect)                                                                                     \
    X(ctx_new)                                                                                     \
    X(ctx_term)                                                                                    \
    X(getsockopt)                                                                                  \
    X(msg_close)                                                                                   \
    X(msg_data)                                                                                    \
    X(msg_get)                                                                                     \
    X(msg_init)                                                                                    \
    X(msg_more)                                                                                    \
    X(msg_recv)                                                                                    \
    X(msg_size)                                                                                    \
    X(recv)                                                                                        \
    X(send)                                                                                        \
    X(setsockopt)                                                                                  \
    X(socket)                                                                                      \
    X(socket_monitor)                                                                              \
    X(strerror)

struct libzmq {
#define X(name) __typeof__(zmq_##name) *name; /* NOLINT(bugprone-macro-parentheses) */
    LIBZMQ_FUNCTIONS(X)
#undef X
};

/* The library stays loaded. */
opd_status libzmq_load(struct libzmq *library, opd_error *error);

#endif

/* A client's socket, with or without TLS. Nothing here blocks. */
#ifndef SERVER_FRONTENDS_GRPC_TRANSPORT_H
#define SERVER_FRONTENDS_GRPC_TRANSPORT_H

#include <sys/types.h>

#include "daemon/server/frontends/common/certificate.h"

enum {
    TRANSPORT_END = -1, /* the client has closed, or something failed */
};

struct transport {
    int descriptor;
    gnutls_session_t tls; /* NULL without it */
    struct certificate *certificate;
    bool shaking_hands;
};

/* Takes the descriptor. `certificate` may be NULL. Call transport_fini() whatever the result. */
bool transport_init(struct transport *transport, int descriptor, struct certificate *certificate);
void transport_fini(struct transport *transport);

/* Takes the handshake as far as it can go. False if it has failed. */
bool transport_shake_hands(struct transport *transport);
bool transport_handshake_writes(const struct transport *transport); /* else it waits to read */

/* These return a number of bytes, which is 0 if the socket is not ready, or TRANSPORT_END. After a
 * write of 0, the next must begin with the same bytes. */
ssize_t transport_read(struct transport *transport, char *to, size_t capacity);
ssize_t transport_write(struct transport *transport, const char *bytes, size_t size);

/* Whether bytes can be read that the socket no longer shows. */
bool transport_has_pending(const struct transport *transport);

/* Tells the client that nothing more comes. */
void transport_shut(struct transport *transport);

#endif

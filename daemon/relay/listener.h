/* Accepts connections for the relay until one has shown a valid certificate and sent a message.
 * Others then wait in the kernel's queue until it is started again. */
#ifndef RELAY_LISTENER_H
#define RELAY_LISTENER_H

#include <netdb.h>

#include "daemon/link/pair.h"
#include "daemon/link/tls.h"
#include "daemon/relay/session.h"

enum {
    RELAY_HANDSHAKES = 32 /* at once; one more displaces the oldest */
};

struct relay_handshake {
    struct relay_listener *listener;
    struct pair *pair; /* NULL for a free entry */
    char peer[INET6_ADDRSTRLEN];
    int64_t since_ns;
};

/* The owner sets the first group of fields, and may change the credentials while it is stopped. */
struct relay_listener {
    const char *url;
    struct tls_credentials *credentials;
    struct relay_session *session; /* takes over the connection */

    struct sockaddr_storage address;
    socklen_t address_size;
    int descriptor;
    uv_poll_t poll;
    uv_timer_t retry;
    struct relay_handshake handshakes[RELAY_HANDSHAKES];
    int64_t quiet_until_ns; /* of the log */
};

/* Listens, and logs where. It stays open until the process ends. */
opd_status relay_listener_open(struct relay_listener *listener, uv_loop_t *loop,
                               const struct tls_address *address, opd_error *error);

/* Stopping also ends the handshakes that are under way. */
void relay_listener_start(struct relay_listener *listener);
void relay_listener_stop(struct relay_listener *listener);

#endif

/* From a URL to a connected socket, without ever blocking. */
#ifndef LIBOPD_DIAL_H
#define LIBOPD_DIAL_H

#include "client/libopd/watch.h"

#include <opd/types.h>
#include <sys/un.h>

struct client_endpoint {
    const char *url;
    bool ipc;
    struct sockaddr_un path;
    char host[256];
    char port[6];
};

/* `url` must outlive the endpoint. */
opd_status endpoint_parse(struct client_endpoint *endpoint, const char *url, opd_error *error);

/* Starts as zeros. */
struct client_dial {
    struct lookup *lookup;
    const struct addrinfo *trying;
    bool connected;
};

/* Call it once, and then at each event of the watch, until it fails or `connected` is set. The
 * watch then holds the socket. */
opd_status dial_advance(struct client_dial *dial, const struct client_endpoint *endpoint,
                        struct watch *watch, opd_error *error);
void dial_fini(struct client_dial *dial);

#endif

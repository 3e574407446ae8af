/* Asks the daemon for `health` as a new client would. It never waits: its owner comes back. */
#ifndef SERVER_FRONTENDS_NATIVE_SELF_CHECK_H
#define SERVER_FRONTENDS_NATIVE_SELF_CHECK_H

#include "daemon/server/frontends/common/listen_address.h"

/* Zeroed, it is ready. */
struct self_check {
    int socket; /* 0, which is always standard input, while no request is open */
    bool sent;
};

void probe_fini(struct self_check *probe);

/* True if a reply has come since the last call. Asks again unless a request is still open. */
bool probe_step(struct self_check *probe, const struct listen_address *address);

#endif

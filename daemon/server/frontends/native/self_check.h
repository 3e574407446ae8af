/* Asks the daemon for `health` as a new client would. It never waits: its owner comes back. */
#ifndef SERVER_PROBE_H
#define SERVER_PROBE_H

#include "daemon/server/clients/listener.h"

/* Zeroed, it is ready. */
struct probe {
    int socket; /* 0, which is always standard input, while no question is open */
    bool sent;
};

void probe_fini(struct probe *probe);

/* True if a reply has come since the last call. Asks again unless a question is still open. */
bool probe_step(struct probe *probe, const struct endpoint *endpoint);

#endif

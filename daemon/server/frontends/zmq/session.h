/* What each of Frigate's connections has asked for, and its one request under way.
 *
 * If its first question about its model fails or takes 30 s, Frigate detects nothing until it is
 * restarted. If a frame gets no answer, it connects anew and names its model again. So:
 *
 *   - A model that is slow to load, or that will be tried again, is said to be loaded. Frames wait
 *     for the load.
 *   - A frame on a connection that has named no model, as after a restart of the daemon, gets no
 *     answer. For the same reason it is safe to forget a session. */
#ifndef SERVER_FRONTENDS_ZMQ_SESSION_H
#define SERVER_FRONTENDS_ZMQ_SESSION_H

#include "daemon/server/api/api_state.h"
#include "daemon/server/frontends/zmq/router_socket.h"

struct frigate_sessions {
    struct api *api;
    struct router_socket *router;
    TAILQ_HEAD(, frigate_session) all; /* the longest silent first */
    size_t count;
    uv_timer_t review; /* of those that wait for a load */

    /* A fault comes back with every frame, and is logged once a minute. */
    opd_error warnings[32];
    size_t warning_count;
    uint64_t warnings_since_ms;
};

/* Sets the router's callbacks. */
void sessions_init(struct frigate_sessions *sessions, struct api *api,
                   struct router_socket *router);

/* Before the router is closed. Takes zeroed sessions too. */
void sessions_close(struct frigate_sessions *sessions);

#endif

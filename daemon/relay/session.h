/* Serves one opd at a time: starts a worker process for its connection, forwards the messages
 * between the two, and ends the process with the connection. */
#ifndef RELAY_SESSION_H
#define RELAY_SESSION_H

#include <netinet/in.h>

#include "daemon/link/local_link.h"
#include "daemon/relay/model_download.h"

struct waiting_offer;

/* The owner sets the first group of fields, and zeroes the others. */
struct relay_session {
    const char *program;
    char *const *words; /* the worker's name and flags, up to a NULL */
    const struct model_store *store;
    void (*ended)(void *context); /* the connection, the process and any download are gone */
    void *context;
    uv_timer_t deadline; /* of leaving, and then of the process's exit; its data is the session */

    /* These last from one connection to the next. */
    struct quarantine quarantine;
    opd_error complaint; /* why the last process gave up, if it said */

    struct pair *pair; /* this and the next two are NULL once they are gone */
    struct worker_link *worker;
    struct model_download *download;
    struct waiting_offer *offers; /* that wait for the download to end, oldest first */
    char peer[INET6_ADDRSTRLEN];
    int64_t hung_ns; /* a plugin that is still loading by then has hung */
};

bool relay_session_is_active(const struct relay_session *session);

/* Takes over the connection, whose first message is `greeting`. */
void relay_session_start(struct relay_session *session, struct pair *pair, const char *peer,
                         const struct link_message *greeting);

/* Asks opd to hang up once its jobs are answered, and gives it a few seconds. */
void relay_session_leave(struct relay_session *session);

#endif

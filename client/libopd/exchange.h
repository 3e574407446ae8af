/* Takes calls to their one result, through reconnections, retries and time limits. It never blocks,
 * runs no callback and takes no lock: its owner waits on `epoll` and hands it the events. */
#ifndef LIBOPD_EXCHANGE_H
#define LIBOPD_EXCHANGE_H

#include "client/libopd/call.h"

struct client_exchange {
    struct client_endpoint endpoint;
    int epoll;
    struct watch timer;
    int64_t timer_due; /* when the timer goes off */

    LIST_HEAD(, route) routes;
    struct route *current; /* takes new attempts; the others only wait for their replies */
    uint64_t last_key;

    struct call_table table;                  /* every call, until it is removed */
    struct call_list deadlines;               /* those that are not done, soonest first */
    struct call_list paused[OPD_MAX_RETRIES]; /* before each retry */
    struct call_list finished;                /* those that are done and have a callback */
};

/* `url` must outlive the exchange. There is nothing to end after a failure. */
opd_status exchange_init(struct client_exchange *exchange, const char *url, opd_error *error);

/* Every call must have been removed. */
void exchange_fini(struct client_exchange *exchange);

/* Borrows the call until it is removed, which may be before it is done. */
opd_status exchange_add(struct client_exchange *exchange, struct client_call *call,
                        opd_error *error);
void exchange_remove(struct client_exchange *exchange, struct client_call *call);

void exchange_handle(struct client_exchange *exchange, const struct epoll_event *events, int count);

/* Ends every call that is not done with this error. */
void exchange_fail_all(struct client_exchange *exchange, const opd_error *error);

/* Makes an event, for the thread that waits on `epoll`. */
void exchange_wake(struct client_exchange *exchange);

bool exchange_is_connected(const struct client_exchange *exchange);

#endif

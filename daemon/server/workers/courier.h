/* Sends loads to a remote worker, each after the model's files if the worker lacks them. */
#ifndef SERVER_WORKERS_COURIER_H
#define SERVER_WORKERS_COURIER_H

#include "daemon/remote/mailbox.h"
#include "daemon/remote/trunk.h"

/* Takes over the answer, which stands for the worker's to a load that never reached it. */
typedef void courier_refusal(void *context, struct letter *answer);

struct courier {
    struct mailbox loads; /* parsed */
    struct mailbox news;  /* the relay's `want` and `stored` */
    struct trunk *trunk;
    const char *worker_program;
    courier_refusal *refuse;
    void *context;
};

void courier_init(struct courier *courier, struct trunk *trunk, const char *worker_program,
                  courier_refusal *refuse, void *context);
void courier_fini(struct courier *courier);

/* The body of a thread, given the courier. It ends soon after the trunk is closed and
 * courier_stop() is called. */
void *courier_run(void *argument);
void courier_stop(struct courier *courier);

#endif

/* Follows the token files and the TLS certificates and keys. They are polled, which sees any way of
 * replacing them: in place, by a rename, or by a swapped link as in a Kubernetes Secret. */
#ifndef SERVER_SECRET_WATCH_H
#define SERVER_SECRET_WATCH_H

#include "daemon/server/core/access.h"
#include "daemon/server/frontend_list.h"

/* The owner sets the first group, and closes the handles, which do not keep the loop alive. */
struct secret_watch {
    const struct config *config;
    struct access *access;
    struct frontend_list *frontends;

    uv_fs_poll_t polls[6];
    uv_timer_t settle;
};

/* Call it before the files are first read, so that no change falls in between. */
opd_status secrets_watch(struct secret_watch *secrets, uv_loop_t *loop, opd_error *error);

/* Reads them all again, and logs their faults. */
void secrets_reload(struct secret_watch *secrets);

#endif

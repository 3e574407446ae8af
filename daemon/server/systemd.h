/* What the daemon and systemd tell each other. Without systemd, none of it has any effect. */
#ifndef SERVER_SYSTEMD_H
#define SERVER_SYSTEMD_H

#include "daemon/server/frontend_list.h"

enum systemd_state {
    SYSTEMD_STARTING,
    SYSTEMD_READY,
    SYSTEMD_RELOADING,
    SYSTEMD_STOPPING,
};

/* The owner sets the first group, and zeroes the rest. */
struct systemd {
    const struct api *api;
    struct listeners *listeners;
    struct frontend_list *frontends;

    enum systemd_state state; /* as systemd was last told */
    uv_timer_t tick;
    char status[64];
};

/* Inherits the sockets that systemd passed.  */
opd_status systemd_start(struct systemd *systemd, opd_error *error);

void systemd_reloading(struct systemd *systemd);

/* Reports what has changed since the last call. */
void systemd_update(struct systemd *systemd);

#endif

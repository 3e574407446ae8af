/* Decides when free pages of the shared memory go back to the system.
 *
 * A fresh page costs several times as much as filling it, so free ones stay while the budget has
 * room for them: the warm ones until traffic pauses, and the others for a second. */
#ifndef SERVER_CALLS_SWEEPER_H
#define SERVER_CALLS_SWEEPER_H

#include <stdbool.h>
#include <uv.h>

struct server;

/* Its handles do not keep the loop alive, and the server closes them. */
struct sweeper {
    struct server *server;
    uv_idle_t sweep;
    uv_timer_t linger;
    uv_timer_t trim;
    bool thorough; /* the sweep goes on although the budget has room */
};

/* Once the regions are open. */
void sweeper_init(struct sweeper *sweeper, struct server *server);

/* Before the loop sleeps. A zeroed sweeper does nothing. */
void sweeper_check(struct sweeper *sweeper);

#endif

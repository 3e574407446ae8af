/* Decides when free pages of the shared memory go back to the system.
 *
 * A fresh page costs several times as much as filling it, so free ones stay while the budget has
 * room for them: the warm ones until traffic pauses, and the others for a second. */
#ifndef SERVER_CORE_PAGE_RELEASE_H
#define SERVER_CORE_PAGE_RELEASE_H

#include <uv.h>

#include "daemon/server/core/memory_budget.h"

/* Its handles do not keep the loop alive, and the server closes them. */
struct page_release {
    struct memory_budget *memory;
    uv_idle_t step;
    uv_timer_t linger;
    uv_timer_t trim;
    bool thorough; /* it goes on although the budget has room */
};

void page_release_init(struct page_release *release, struct memory_budget *memory, uv_loop_t *loop);

/* Before the loop sleeps. Zeroed, it does nothing. */
void page_release_check(struct page_release *release);

#endif

#include "daemon/link/link.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>

void link_end_init(struct link_end *end, int64_t exit_status, int64_t signal)
{
    *end = (struct link_end){.cause = LINK_EXITED, .exit_status = exit_status, .signal = signal};
    if (signal > 0) {
        end->killed = signal == SIGKILL || signal == SIGTERM;
        end->cause = end->killed ? LINK_LOST : LINK_CRASHED;
        (void)snprintf(end->how, sizeof end->how, "signal %" PRId64 " (%s)", signal,
                       strsignal(signal < NSIG ? (int)signal : 0));
    } else {
        end->clean = exit_status == 0;
        (void)snprintf(end->how, sizeof end->how, "exit status %" PRId64, exit_status);
    }
}

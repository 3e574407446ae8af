#include "daemon/worker/startup.h"

#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/progress.h"
#include "proto/channel.h"

opd_status startup_skip(struct startup *startup, const char *text, opd_error *error)
{
    if (startup->skip_count == QUARANTINE_MAX || !strchr(text, '=')) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "--skip-plugin: expected PATH=REASON, at most %d times", QUARANTINE_MAX);
    }
    startup->skips[startup->skip_count++] = text;
    return OPD_OK;
}

static void tell(enum progress_mark mark, const char *text)
{
    if (!progress_tell(CHANNEL_FD_LIFELINE, mark, text)) {
        _exit(1);
    }
}

static const char *vet(const void *context, const char *path)
{
    const struct startup *startup = context;
    const char *reason = quarantine_reason(startup->skips, startup->skip_count, path);

    if (!reason) {
        tell(PROGRESS_PLUGIN, path);
    }
    return reason;
}

void startup_begin(struct startup *startup, struct registry *registry)
{
    /* Nothing watches the lifeline yet, and a plugin or a device may hang. */
    (void)prctl(PR_SET_PDEATHSIG, SIGKILL);
    startup->followed = true;
    registry->quiet = startup->retry;
    registry->vet = vet;
    registry->vet_context = startup;
}

void startup_past_plugins(const struct startup *startup)
{
    if (startup->followed) {
        tell(PROGRESS_PAST_PLUGINS, "");
    }
}

void startup_end(struct startup *startup)
{
    startup->over = true;
    if (startup->followed) {
        (void)prctl(PR_SET_PDEATHSIG, SIGCONT);
    }
}

void startup_complain(const struct startup *startup, const char *message)
{
    if (!progress_tell(CHANNEL_FD_LIFELINE, PROGRESS_COMPLAINT, message) || startup->over) {
        log_error("%s", message);
    }
}

#include "client/opctl/output/progress.h"

#include <stdio.h>
#include <unistd.h>

#include "client/opctl/util/timing.h"

#define BAR "####################"
#define BAR_WIDTH ((int)sizeof BAR - 1)

static const double terminal_period = 0.1;
static const double log_period = 5;

struct opctl_progress progress_start(size_t total)
{
    return (struct opctl_progress){
        .total = total, .started_us = now_us(), .on_terminal = isatty(STDERR_FILENO)};
}

double progress_seconds(const struct opctl_progress *progress)
{
    return (now_us() - progress->started_us) / 1e6;
}

void progress_show(struct opctl_progress *progress, size_t done)
{
    double seconds = progress_seconds(progress);
    double period = !progress->on_terminal ? log_period : progress->drawn ? terminal_period : 0;

    if (progress->total < 2 || seconds - progress->shown < period) {
        return;
    }
    progress_clear(progress);
    (void)fflush(stdout);
    if (progress->step) {
        int filled =
            (int)(BAR_WIDTH * (done < progress->total ? done : progress->total) / progress->total);

        (void)fprintf(stderr, "%s [%-*.*s] ", progress->step, BAR_WIDTH, filled, BAR);
    }
    (void)fprintf(stderr, "%zu of %zu%s", done, progress->total, progress->step ? "" : " files");
    if (done > 0 && seconds > 1) {
        (void)fprintf(stderr, ", about %.0f s left",
                      seconds / (double)done * (double)(progress->total - done));
    }
    (void)fputs(progress->on_terminal ? "" : "\n", stderr);
    progress->shown = seconds;
    progress->drawn = progress->on_terminal;
}

void progress_clear(struct opctl_progress *progress)
{
    if (progress->drawn) {
        (void)fputs("\r\033[K", stderr);
    }
    progress->drawn = false;
}

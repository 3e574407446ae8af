#include "client/opctl/progress.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>

static const double terminal_period = 0.1;
static const double log_period = 5;

static double now(void)
{
    struct timespec time;

    (void)clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

struct progress progress_start(size_t total)
{
    return (struct progress){
        .total = total, .started = now(), .on_terminal = isatty(STDERR_FILENO)};
}

double progress_seconds(const struct progress *progress)
{
    return now() - progress->started;
}

void progress_show(struct progress *progress, size_t done)
{
    double seconds = progress_seconds(progress);
    double period = !progress->on_terminal ? log_period : progress->drawn ? terminal_period : 0;

    if (progress->total < 2 || seconds - progress->shown < period) {
        return;
    }
    progress_clear(progress);
    (void)fflush(stdout);
    (void)fprintf(stderr, "%zu of %zu files", done, progress->total);
    if (done > 0 && seconds > 1) {
        (void)fprintf(stderr, ", about %.0f s left",
                      seconds / (double)done * (double)(progress->total - done));
    }
    (void)fputs(progress->on_terminal ? "" : "\n", stderr);
    progress->shown = seconds;
    progress->drawn = progress->on_terminal;
}

void progress_clear(struct progress *progress)
{
    if (progress->drawn) {
        (void)fputs("\r\033[K", stderr);
    }
    progress->drawn = false;
}

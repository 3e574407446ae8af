/* How far a long command has come, on standard error: one line that a terminal redraws, or a new
 * line now and then in a log. */
#ifndef OPCTL_OUTPUT_PROGRESS_H
#define OPCTL_OUTPUT_PROGRESS_H

#include <stdbool.h>
#include <stddef.h>

struct opctl_progress {
    const char *step; /* which then has a bar; NULL for a count of files */
    size_t total;
    double started_us;
    double shown; /* in seconds since then */
    bool on_terminal;
    bool drawn;
};

struct opctl_progress progress_start(size_t total);
double progress_seconds(const struct opctl_progress *progress);
void progress_show(struct opctl_progress *progress, size_t done);

/* Before anything else is printed. */
void progress_clear(struct opctl_progress *progress);

#endif

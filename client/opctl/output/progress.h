/* How far a long command has come, on standard error: one line that a terminal redraws, or a new
 * line now and then in a log. */
#ifndef OPCTL_PROGRESS_H
#define OPCTL_PROGRESS_H

#include <stdbool.h>
#include <stddef.h>

struct progress {
    size_t total;
    double started; /* in seconds */
    double shown;
    bool on_terminal;
    bool drawn;
};

struct progress progress_start(size_t total);
double progress_seconds(const struct progress *progress);
void progress_show(struct progress *progress, size_t done);

/* Before anything else is printed. */
void progress_clear(struct progress *progress);

#endif

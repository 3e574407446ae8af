/* What a starting worker tells on its lifeline, so that a failure can be laid at the right door.
 *
 * Each line ends in NUL. "+PATH": it now loads that plugin. "-": it is past its plugins. "!TEXT":
 * it gives up for that reason. An empty line: it listens. */
#ifndef BASE_PROGRESS_H
#define BASE_PROGRESS_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

enum progress_mark {
    PROGRESS_PLUGIN = '+',
    PROGRESS_PAST_PLUGINS = '-',
    PROGRESS_COMPLAINT = '!',
};

/* A zeroed one is ready to read. */
struct progress {
    char last[PATH_MAX + 1]; /* whole line */
    char line[PATH_MAX + 1];
    size_t size;
    bool listens;
};

/* False if the other end has gone. */
bool progress_tell(int descriptor, enum progress_mark mark, const char *text);

void progress_read(struct progress *progress, const char *bytes, size_t size);

/* The text of the last line if it has this mark, or else NULL. */
const char *progress_last(const struct progress *progress, enum progress_mark mark);

#endif

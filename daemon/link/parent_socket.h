/* A stream socket between a worker and the process that started it. The worker
 * tells on it how far its start has come, before it has an nng socket, and exits when the other end
 * closes.
 *
 * Each line starts with a mark and ends in NUL. */
#ifndef LINK_PARENT_SOCKET_H
#define LINK_PARENT_SOCKET_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

enum start_mark {
    START_PLUGIN = '+', /* it now loads the plugin with this path */
    START_PAST_PLUGINS = '-',
    START_LISTENING = '=',
    START_COMPLAINT = '!', /* it gives up for this reason */
};

/* For the worker. False if the other end has gone. */
bool parent_socket_tell(enum start_mark mark, const char *text);
void parent_socket_await_close(void);

/* A zeroed one is ready to read. */
struct start_reader {
    char last[PATH_MAX + 1]; /* whole line */
    char line[PATH_MAX + 1];
    size_t size;
    bool listens;
};

void start_reader_feed(struct start_reader *reader, const char *bytes, size_t size);

/* The text of the last line if it has this mark, or else NULL. */
const char *start_reader_last(const struct start_reader *reader, enum start_mark mark);

#endif

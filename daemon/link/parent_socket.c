#include "daemon/link/parent_socket.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/link/messages.h"

bool parent_socket_tell(enum start_mark mark, const char *text)
{
    char line[PATH_MAX + 1];

    (void)snprintf(line, sizeof line, "%c%s", (char)mark, text);
    size_t size = strlen(line) + 1;
    return TEMP_FAILURE_RETRY(send(LINK_FD_PARENT, line, size, MSG_NOSIGNAL)) == (ssize_t)size;
}

void parent_socket_await_close(void)
{
    char byte;

    while (TEMP_FAILURE_RETRY(read(LINK_FD_PARENT, &byte, 1)) > 0) {
    }
}

void start_reader_feed(struct start_reader *reader, const char *bytes, size_t size)
{
    for (const char *byte = bytes; byte < bytes + size; byte++) {
        if (*byte == '\0') {
            memcpy(reader->last, reader->line, reader->size);
            reader->last[reader->size] = '\0';
            reader->listens |= reader->last[0] == START_LISTENING;
            reader->size = 0;
        } else if (reader->size < sizeof reader->line - 1) {
            reader->line[reader->size++] = *byte;
        }
    }
}

const char *start_reader_last(const struct start_reader *reader, enum start_mark mark)
{
    return reader->last[0] == (char)mark ? reader->last + 1 : NULL;
}

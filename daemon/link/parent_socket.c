#include "daemon/base/progress.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

bool progress_tell(int descriptor, enum progress_mark mark, const char *text)
{
    char line[PATH_MAX + 1];

    (void)snprintf(line, sizeof line, "%c%s", (char)mark, text);
    size_t size = strlen(line) + 1;
    return TEMP_FAILURE_RETRY(send(descriptor, line, size, MSG_NOSIGNAL)) == (ssize_t)size;
}

void progress_read(struct progress *progress, const char *bytes, size_t size)
{
    for (const char *byte = bytes; byte < bytes + size; byte++) {
        if (*byte == '\0') {
            memcpy(progress->last, progress->line, progress->size);
            progress->last[progress->size] = '\0';
            progress->listens |= progress->size == 0;
            progress->size = 0;
        } else if (progress->size < sizeof progress->line - 1) {
            progress->line[progress->size++] = *byte;
        }
    }
}

const char *progress_last(const struct progress *progress, enum progress_mark mark)
{
    return progress->last[0] == (char)mark ? progress->last + 1 : NULL;
}

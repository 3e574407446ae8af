#include "daemon/server/config/textfile.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/text.h"

#define MAX_FILE_BYTES (4 << 20)

#define BOM "\xEF\xBB\xBF"
#define NO_BREAK_SPACE "\xC2\xA0"

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* Windows' own tools save UTF-16. The text has room for twice its size. */
static opd_status convert_utf16(char *text, size_t *size, opd_error *error)
{
    if (!starts_with(text, "\xFF\xFE") && !starts_with(text, "\xFE\xFF")) {
        return OPD_OK;
    }
    char *from = text;
    char *copy = malloc(2 * *size);
    char *to = copy;
    size_t left = *size;
    size_t room = 2 * *size;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    bool opened = (intptr_t)converter != -1;
    bool done = copy && opened && iconv(converter, &from, &left, &to, &room) != (size_t)-1;

    if (done) {
        *size = (size_t)(to - copy);
        memcpy(text, copy, *size);
        text[*size] = '\0';
    }
    if (opened) {
        (void)iconv_close(converter);
    }
    free(copy);
    return done ? OPD_OK
                : OPD_FAIL(error, OPD_INVALID_ARGUMENT, "cannot read its UTF-16; save it as UTF-8");
}

/* The caller frees *text, even after a failure. */
static opd_status read_text(int file, char **text, size_t *size, opd_error *error)
{
    struct stat status;

    if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size > MAX_FILE_BYTES) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected a regular file of at most 4 MiB");
    }
    *size = (size_t)status.st_size;
    *text = calloc(2 * *size + 1, 1);
    if (!*text) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    ssize_t count = read(file, *text, *size);
    if (count != status.st_size) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s",
                        count < 0 ? strerror(errno) : "it changed while it was read");
    }
    return convert_utf16(*text, size, error);
}

size_t textfile_space(const char *text)
{
    if (starts_with(text, NO_BREAK_SPACE)) {
        return strlen(NO_BREAK_SPACE);
    }
    return starts_with(text, BOM) ? strlen(BOM) : isspace((unsigned char)*text) != 0;
}

static char *trim(char *line)
{
    while (textfile_space(line)) {
        line += textfile_space(line);
    }
    char *end = line;
    for (char *at = line; *at;) {
        size_t space = textfile_space(at);

        at += space ? space : 1;
        end = space ? end : at;
    }
    *end = '\0';
    return line;
}

/* The text ends with a NUL at `end`. */
static opd_status visit_lines(char *text, const char *end, textfile_visitor visit, void *context,
                              int *number, opd_error *error)
{
    opd_status status = OPD_OK;

    while (status == OPD_OK && text < end) {
        char *line = text;
        char *stop = line + strcspn(line, "\r\n");

        ++*number;
        if (*stop == '\0' && stop < end) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "found a zero byte; save the file as UTF-8 text");
        }
        text = stop + (starts_with(stop, "\r\n") ? 2 : 1);
        *stop = '\0';
        status = visit(context, trim(line), *number, error);
    }
    return status;
}

opd_status textfile_read(const char *path, textfile_visitor visit, void *context, opd_error *error)
{
    /* Opening a FIFO must not stall the daemon. */
    int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    char *text = NULL;
    size_t size = 0;
    int number = 0;

    if (file < 0) {
        return OPD_FAIL(error, OPD_NOT_FOUND, "cannot read %s: %s", path, strerror(errno));
    }
    opd_status status = read_text(file, &text, &size, error);
    (void)close(file);
    if (status) {
        (void)error_prefix(error, "%s: ", path);
    } else if (visit_lines(text, text + size, visit, context, &number, error)) {
        status = error_prefix(error, "%s:%d: ", path, number);
    }
    free(text);
    return status;
}

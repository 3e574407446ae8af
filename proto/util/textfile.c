#include "proto/util/textfile.h"

#include <ctype.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>

#include "proto/util/file.h"
#include "proto/util/text.h"

#define MAX_FILE_BYTES (4 << 20)

#define BOM "\xEF\xBB\xBF"
#define NO_BREAK_SPACE "\xC2\xA0"

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* False if the text is not UTF-16 after all. */
static bool convert_utf16(char **text, size_t *size)
{
    char *from = *text;
    char *copy = calloc(2 * *size + 1, 1);
    char *to = copy;
    size_t room = 2 * *size;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    bool opened = (intptr_t)converter != -1;
    bool done = copy && opened && iconv(converter, &from, size, &to, &room) != (size_t)-1;

    if (opened) {
        (void)iconv_close(converter);
    }
    free(*text);
    *text = copy;
    *size = (size_t)(to - copy);
    return done;
}

static char *next_line(char *text)
{
    text += strcspn(text, "\r\n");
    return text + (starts_with(text, "\r\n") ? 2 : *text != '\0');
}

opd_status textfile_decode(const char *path, char **text, size_t size, opd_error *error)
{
    opd_status status = OPD_OK;

    if ((starts_with(*text, "\xFF\xFE") || starts_with(*text, "\xFE\xFF")) &&
        !convert_utf16(text, &size)) {
        status = OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                          "%s: cannot read its UTF-16; save it as UTF-8", path);
    } else if (strlen(*text) < size) {
        int number = 1;

        for (char *line = *text; line[strcspn(line, "\r\n")]; line = next_line(line)) {
            number++;
        }
        status = OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                          "%s:%d: found a zero byte; save the file as UTF-8 text", path, number);
    }
    if (status) {
        free(*text);
    }
    return status;
}

opd_status textfile_load(const char *path, char **text, opd_error *error)
{
    size_t size;
    opd_status status = file_load(path, MAX_FILE_BYTES, text, &size, error);

    return status ? status : textfile_decode(path, text, size, error);
}

size_t textfile_space(const char *text)
{
    if (starts_with(text, NO_BREAK_SPACE)) {
        return strlen(NO_BREAK_SPACE);
    }
    return starts_with(text, BOM) ? strlen(BOM) : isspace((unsigned char)*text) != 0;
}

/* A line of spaces alone is left as one space. */
static char *trim(char *line)
{
    bool has_space = false;

    for (; textfile_space(line); line += textfile_space(line)) {
        has_space |= !starts_with(line, BOM);
    }
    if (!*line && has_space) {
        *--line = ' ';
        return line;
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

char *textfile_line(char **rest)
{
    char *line = *rest;

    if (!*line) {
        return NULL;
    }
    *rest = next_line(line);
    line[strcspn(line, "\r\n")] = '\0';
    return trim(line);
}

opd_status textfile_read(const char *path, textfile_visitor visit, void *context, opd_error *error)
{
    char *text;
    opd_status status = textfile_load(path, &text, error);
    int number = 0;

    if (status) {
        return status;
    }
    for (char *rest = text, *line; !status && (line = textfile_line(&rest));) {
        if (visit(context, line, ++number, error)) {
            status = error_prefix(error, "%s:%d: ", path, number);
        }
    }
    free(text);
    return status;
}

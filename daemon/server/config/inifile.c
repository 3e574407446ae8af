/* inih splits long lines, joins indented ones, and tells its handler no line number; which of that
 * can be changed differs between its builds. So it gets one clean line at a time, after the heading
 * that the line stands under. */
#include "daemon/server/config/inifile.h"

#include <ctype.h>
#include <ini.h>
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/server/config/textfile.h"
#include "proto/text.h"

#define MAX_LINE_BYTES (INI_MAX_LINE - 3)
#define ESCAPED_BYTES (4 * INI_MAX_LINE)

struct reader {
    char heading[MAX_LINE_BYTES + 1];
    int line;
    inifile_visitor visit;
    void *context;
    opd_status status;
    opd_error *error;
};

/* Drops the comment, and makes every run of spaces one. False if the rest does not fit. */
static bool clean(char to[static MAX_LINE_BYTES + 1], const char *from)
{
    size_t length = 0;
    bool after_space = true;

    while (*from && !(after_space && strchr("#;", *from))) {
        size_t space = textfile_space(from);
        bool gap = after_space && length > 0;

        after_space = space > 0;
        from += space;
        if (space) {
            continue;
        }
        if (length + gap >= MAX_LINE_BYTES) {
            return false;
        }
        if (gap) {
            to[length++] = ' ';
        }
        to[length++] = *from++;
    }
    to[length] = '\0';
    return true;
}

static const char *tidy(char to[ESCAPED_BYTES], const char *text, bool is_name)
{
    static const char *const quotes[][2] = {
        {"\"", "\""}, {"'", "'"}, {"\u201C", "\u201D"}, {"\u2018", "\u2019"}};
    size_t size = strlen(text);

    for (size_t i = 0; i < COUNT_OF(quotes); i++) {
        size_t width = strlen(quotes[i][0]);

        if (size >= 2 * width && memcmp(text, quotes[i][0], width) == 0 &&
            memcmp(text + size - width, quotes[i][1], width) == 0) {
            text += width;
            size -= 2 * width;
            break;
        }
    }
    for (; size > 0 && text[0] == ' '; size--) {
        text++;
    }
    while (size > 0 && text[size - 1] == ' ') {
        size--;
    }
    text_escape(to, (size_t)ESCAPED_BYTES, text, size);
    for (char *letter = to; is_name && *letter; letter++) {
        *letter = (char)tolower((unsigned char)*letter);
    }
    return to;
}

/* inih cuts long headings short. */
static const char *subject_of(char to[ESCAPED_BYTES], const char *heading)
{
    const char *end = heading[0] ? strrchr(heading, ']') : heading;
    const char *start = heading + strspn(heading, "[ ");
    char subject[MAX_LINE_BYTES + 1];

    start += strcspn(start, " ]");
    start += *start == ' ';
    (void)snprintf(subject, sizeof subject, "%.*s", (int)(end - start), start);
    return tidy(to, subject, false);
}

static int on_entry(void *user, const char *section, const char *key, const char *value)
{
    struct reader *reader = user;
    char texts[4][ESCAPED_BYTES];
    struct inifile_entry entry = {
        .section = tidy(texts[0], section, true),
        .subject = subject_of(texts[3], reader->heading),
        .key = key ? tidy(texts[1], key, true) : NULL,
        .value = tidy(texts[2], value, false),
        .line = reader->line,
    };

    for (char *dash = entry.key ? strchr(texts[1], '-') : NULL; dash; dash = strchr(dash, '-')) {
        *dash = '_';
    }
    reader->status = reader->visit(reader->context, &entry, reader->error);
    return true;
}

static opd_status on_line(void *context, const char *line, int number, opd_error *error)
{
    struct reader *reader = context;
    char cleaned[MAX_LINE_BYTES + 1];
    char text[2 * INI_MAX_LINE];

    if (!clean(cleaned, line)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the line is longer than %d bytes, comments aside", MAX_LINE_BYTES);
    }
    (void)snprintf(text, sizeof text, "%s\n%s\n", reader->heading, cleaned);
    reader->line = number;
    if (ini_parse_string(text, on_entry, reader) != 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected KEY = VALUE or [SECTION]");
    }
    if (cleaned[0] == '[') {
        memcpy(reader->heading, cleaned, sizeof cleaned);
        *strchr(cleaned, ']') = '\0';
        (void)on_entry(reader, cleaned + 1, NULL, "");
    }
    return reader->status;
}

opd_status inifile_read(const char *path, inifile_visitor visit, void *context, opd_error *error)
{
    struct reader reader = {.visit = visit, .context = context, .error = error};

    return textfile_read(path, on_line, &reader, error);
}

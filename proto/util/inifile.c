#include "proto/util/inifile.h"

#include <ctype.h>
#include <ini.h>
#include <stdlib.h>
#include <string.h>

#include "proto/util/text.h"
#include "proto/util/textfile.h"

enum {
    MAX_LINE_BYTES = 8 << 20, /* more than a whole file, so that a comment may have any length */
    MAX_TEXT_BYTES = 4096,    /* of a heading, a key or a value */
    ESCAPED_BYTES = 4 * MAX_TEXT_BYTES + 1,
};

struct reader {
    char *rest; /* of the file */
    struct inifile_entry entry;
    char section[ESCAPED_BYTES];
    char subject[ESCAPED_BYTES];
    char key[ESCAPED_BYTES];
    char value[ESCAPED_BYTES];
    inifile_visitor visit;
    void *context;
    opd_status status;
    opd_error *error;
};

/* Debian's inih has these options as globals, so they are set before any thread reads a file. */
__attribute__((constructor)) static void configure_inih(void)
{
    static char comment_marks[] = "#;";

    ini_use_stack = false;
    ini_initial_alloc = ini_max_line = MAX_LINE_BYTES;
    ini_inline_comment_prefixes = comment_marks;
    ini_stop_on_first_error = true;
}

/* inih cuts a heading at 49 bytes, and reports none that has no keys under it. So it is given a
 * heading as the value of a nameless key. Every run of spaces, of any kind, becomes one space. */
static char *give_line(char *buffer, int capacity, void *context)
{
    struct reader *reader = context;
    const char *from = textfile_line(&reader->rest);
    char *to = buffer;

    if (!from) {
        return NULL;
    }
    reader->entry.text = from;
    reader->entry.line++;
    if (*from == '[') {
        *to++ = '=';
    }
    while (*from && to < buffer + capacity - 1) {
        size_t space = textfile_space(from);

        if (!space) {
            *to++ = *from++;
        } else if (!textfile_space(from += space)) {
            *to++ = ' ';
        }
    }
    *to = '\0';
    return buffer;
}

/* Takes off a pair of quotes, and the spaces inside and outside them. */
static void unquote(char to[static ESCAPED_BYTES], const char *text, size_t size)
{
    static const char *const quotes[][2] = {
        {"\"", "\""}, {"'", "'"}, {"\u201C", "\u201D"}, {"\u2018", "\u2019"}};

    for (size_t i = 0; i < sizeof quotes / sizeof *quotes; i++) {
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
    text_escape(to, ESCAPED_BYTES, text, size);
}

/* `dash` takes the place of each "-". */
static void to_lower_case(char *name, char dash)
{
    for (; *name; name++) {
        *name = (char)(*name == '-' ? dash : tolower((unsigned char)*name));
    }
}

/* A subject may have brackets of its own, as in [input images[0]]. */
static void take_heading(struct reader *reader, const char *heading)
{
    const char *subject = heading + strspn(heading, "[ ");

    subject += strcspn(subject, " ]");
    subject += *subject == ' ';
    unquote(reader->subject, subject, (size_t)(strrchr(heading, ']') - subject));
    unquote(reader->section, heading + 1, strcspn(heading + 1, "]"));
    to_lower_case(reader->section, '-');
}

/* Returns false to stop inih. */
static int take_entry(void *context, const char *section, const char *key, const char *value)
{
    struct reader *reader = context;
    bool is_heading = reader->entry.text[0] == '[';

    (void)section;
    if (strlen(key) > MAX_TEXT_BYTES || strlen(value) > MAX_TEXT_BYTES) {
        reader->status =
            OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT,
                     "a heading, a key or a value may have at most %d bytes", MAX_TEXT_BYTES);
        return false;
    }
    if (is_heading && !strchr(value, ']')) {
        return false;
    }
    if (is_heading) {
        take_heading(reader, value);
    }
    unquote(reader->key, key, strlen(key));
    to_lower_case(reader->key, '_');
    unquote(reader->value, value, is_heading ? 0 : strlen(value));
    reader->entry.key = is_heading ? NULL : reader->key;
    reader->status = reader->visit(reader->context, &reader->entry, reader->error);
    return reader->status == OPD_OK;
}

opd_status inifile_read(const char *path, inifile_visitor visit, void *context, opd_error *error)
{
    char *text;
    opd_status status = textfile_load(path, &text, error);

    if (status) {
        return status;
    }
    struct reader reader = {
        .rest = text,
        .entry = {.section = reader.section, .subject = reader.subject, .value = reader.value},
        .visit = visit,
        .context = context,
        .error = error,
    };
    int result = ini_parse_stream(give_line, &reader, take_entry, &reader);
    free(text);
    if (result < 0) {
        return OPD_FAIL(error, OPD_OVERLOADED, "%s: out of memory", path);
    }
    if (result > 0 && !reader.status) {
        opd_error_set(error, OPD_INVALID_ARGUMENT, "expected KEY = VALUE or [SECTION]");
    }
    return result > 0 ? error_prefix(error, "%s:%d: ", path, reader.entry.line) : OPD_OK;
}

opd_status inifile_mismatch(const struct inifile_entry *entry, const char *expected,
                            opd_error *error)
{
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s must be %s, not \"%s\"", entry->key, expected,
                    entry->value);
}

opd_status inifile_set_once(const struct inifile_entry *entry, int *line, opd_error *error)
{
    if (*line) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s is already set on line %d", entry->key,
                        *line);
    }
    *line = entry->line;
    return OPD_OK;
}

#include "daemon/server/config/textproto.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "proto/util/text.h"
#include "proto/util/textfile.h"

enum {
    MAX_DEPTH = 32
};

/* Between calls, `at` is at a token or at the end. */
struct parser {
    const char *at;
    int line;
    struct pool *pool;
    char *string; /* room for the longest that the text could hold */
    opd_error *error;
};

static void skip_space(struct parser *parser)
{
    for (size_t size = 1; size > 0; parser->at += size) {
        const char *at = parser->at;

        size = *at == '#' ? strcspn(at, "\r\n") : textfile_space(at);
        parser->line += *at == '\n' || (*at == '\r' && at[1] != '\n');
    }
}

static bool take(struct parser *parser, char symbol)
{
    if (*parser->at != symbol) {
        return false;
    }
    parser->at++;
    skip_space(parser);
    return true;
}

static opd_status expected(const struct parser *parser, const char *what)
{
    char found[64];

    if (!*parser->at) {
        return OPD_FAIL(parser->error, OPD_INVALID_ARGUMENT, "expected %s, but the file ends",
                        what);
    }
    text_escape(found, sizeof found, parser->at, strcspn(parser->at, " \t\r\n"));
    return OPD_FAIL(parser->error, OPD_INVALID_ARGUMENT, "expected %s, not %s", what, found);
}

static opd_status keep_string(const struct parser *parser, char *end, const char **text)
{
    *end = '\0';
    *text = pool_string(parser->pool, parser->string);
    return *text ? OPD_OK : OPD_FAIL(parser->error, OPD_OVERLOADED, "out of memory");
}

static opd_status read_word(struct parser *parser, const char *what, const char **text)
{
    char *to = parser->string;

    if (take(parser, '-')) {
        *to++ = '-';
    }
    const char *start = parser->at;
    while (isalnum((unsigned char)*parser->at) || (*parser->at && strchr("_.+-", *parser->at))) {
        *to++ = *parser->at++;
    }
    if (parser->at == start) {
        return expected(parser, what);
    }
    skip_space(parser);
    return keep_string(parser, to, text);
}

/* From `least` to `most` digits. 0 if there are too few. */
static unsigned long read_digits(struct parser *parser, int base, size_t least, size_t most)
{
    const char *allowed = base == 8 ? "01234567" : "0123456789abcdefABCDEF";
    char digits[9] = "";
    size_t count = 0;

    while (count < most && *parser->at && strchr(allowed, *parser->at)) {
        digits[count++] = *parser->at++;
    }
    return count < least ? 0 : strtoul(digits, NULL, base);
}

static char *put_utf8(char *to, unsigned long code)
{
    int following = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;

    *to++ = (char)((following ? 0xFF80 >> following : 0) | code >> 6 * following);
    while (following-- > 0) {
        *to++ = (char)(0x80 | (code >> 6 * following & 0x3F));
    }
    return to;
}

/* Reads what follows a backslash. NULL if that is no escape, or gives a zero byte. */
static char *read_escape(struct parser *parser, char *to)
{
    static const char letters[] = "abfnrtv?\\'\"";
    static const char meanings[] = "\a\b\f\n\r\t\v?\\'\"";
    char letter = *parser->at;
    const char *simple = letter ? strchr(letters, letter) : NULL;
    unsigned long code;

    parser->at += simple || (letter && strchr("uUxX", letter));
    if (letter == 'u' || letter == 'U') {
        size_t digits = letter == 'u' ? 4 : 8;

        code = read_digits(parser, 16, digits, digits);
        return code > 0 && code <= 0x10FFFF ? put_utf8(to, code) : NULL;
    }
    code = simple                           ? (unsigned char)meanings[simple - letters]
           : letter == 'x' || letter == 'X' ? read_digits(parser, 16, 1, 2)
                                            : read_digits(parser, 8, 1, 3);
    *to = (char)code;
    return code > 0 && code <= UCHAR_MAX ? to + 1 : NULL;
}

static bool is_quote(char letter)
{
    return letter == '"' || letter == '\'';
}

/* Literals that follow each other are one string. */
static opd_status read_string(struct parser *parser, const char **text)
{
    char *to = parser->string;

    while (is_quote(*parser->at)) {
        char quote = *parser->at++;

        while (!take(parser, quote)) {
            if (strchr("\r\n", *parser->at)) {
                return OPD_FAIL(parser->error, OPD_INVALID_ARGUMENT,
                                "the string has no closing quote on its line");
            }
            *to = *parser->at++;
            to = *to == '\\' ? read_escape(parser, to) : to + 1;
            if (!to) {
                return OPD_FAIL(parser->error, OPD_INVALID_ARGUMENT,
                                "the string has a bad escape; write a backslash as \\\\");
            }
        }
    }
    return keep_string(parser, to, text);
}

static opd_status read_fields(struct parser *parser, char closing, int depth,
                              const struct textproto_field **link);

/* Appends a field at `*link`, and moves that on. */
/* NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it */
static opd_status read_value(struct parser *parser, const char *name, bool has_colon, int depth,
                             const struct textproto_field ***link)
{
    struct textproto_field *field = pool_allocate(parser->pool, 1, sizeof *field);

    if (!field) {
        return OPD_FAIL(parser->error, OPD_OVERLOADED, "out of memory");
    }
    *field = (struct textproto_field){.name = name, .line = parser->line, .text = ""};
    **link = field;
    *link = &field->next;

    char closing = take(parser, '{') ? '}' : take(parser, '<') ? '>' : '\0';
    if (closing) {
        field->kind = TEXTPROTO_MESSAGE;
        return read_fields(parser, closing, depth + 1, &field->fields);
    }
    if (!has_colon) {
        return expected(parser, "\":\" or \"{\" after a field's name");
    }
    field->kind = is_quote(*parser->at) ? TEXTPROTO_STRING : TEXTPROTO_WORD;
    return field->kind == TEXTPROTO_STRING ? read_string(parser, &field->text)
                                           : read_word(parser, "a value", &field->text);
}

/* NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it */
static opd_status read_field(struct parser *parser, int depth, const struct textproto_field ***link)
{
    const char *name = NULL;
    opd_status status = read_word(parser, depth ? "a field or a closing brace" : "a field", &name);
    bool has_colon = !status && take(parser, ':');

    if (status || !take(parser, '[')) {
        return status ? status : read_value(parser, name, has_colon, depth, link);
    }
    for (bool first = true; !status && !take(parser, ']'); first = false) {
        status = first || take(parser, ',') ? read_value(parser, name, has_colon, depth, link)
                                            : expected(parser, "\",\" or \"]\"");
    }
    return status;
}

/* `closing` is the zero byte for the whole file. */
/* NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it */
static opd_status read_fields(struct parser *parser, char closing, int depth,
                              const struct textproto_field **link)
{
    if (depth > MAX_DEPTH) {
        return OPD_FAIL(parser->error, OPD_INVALID_ARGUMENT, "messages nest over %d deep",
                        MAX_DEPTH);
    }
    while (closing ? !take(parser, closing) : *parser->at != '\0') {
        if (read_field(parser, depth, &link)) {
            return parser->error->status;
        }
        (void)(take(parser, ',') || take(parser, ';'));
    }
    return OPD_OK;
}

opd_status textproto_read(const char *path, struct pool *pool,
                          const struct textproto_field **fields, opd_error *error)
{
    char *text;
    opd_status status = textfile_load(path, &text, error);

    *fields = NULL;
    if (status) {
        return status;
    }
    struct parser parser = {text, 1, pool, malloc(strlen(text) + 1), error};
    skip_space(&parser);
    if (parser.string ? read_fields(&parser, '\0', 0, fields)
                      : OPD_FAIL(error, OPD_OVERLOADED, "out of memory")) {
        status = error_prefix(error, "%s:%d: ", path, parser.line);
    }
    free(parser.string);
    free(text);
    return status;
}

const struct textproto_field *textproto_find(const struct textproto_field *field, const char *name)
{
    while (field && strcmp(field->name, name) != 0) {
        field = field->next;
    }
    return field;
}

#include "daemon/worker/tasks/python_literal.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    REPLACEMENT = 0xfffd,
    NUMBER_BYTES = 24
};

struct literal_reader {
    const char *at;
    /* Where the next string goes. An escape of two bytes can become three, and keys stay while
     * their values are read, so twice the text is enough for all. */
    char *strings;
    struct pack pack;
};

static bool take(struct literal_reader *reader, const char *word)
{
    reader->at += strspn(reader->at, " \t\r\n");
    if (strncmp(reader->at, word, strlen(word)) != 0) {
        return false;
    }
    reader->at += strlen(word);
    return true;
}

/* Takes from `least` to `most` digits. */
static bool take_digits(struct literal_reader *reader, uint32_t base, int least, int most,
                        uint32_t *value)
{
    static const char digits[] = "0123456789abcdef";
    int count = 0;

    for (*value = 0; count < most; count++, reader->at++) {
        const char *digit = memchr(digits, tolower((unsigned char)*reader->at), base);

        if (!digit) {
            break;
        }
        *value = *value * base + (uint32_t)(digit - digits);
    }
    return count >= least;
}

/* What neither C nor UTF-8 can hold is replaced. */
static void put_character(struct literal_reader *reader, uint32_t code)
{
    if (code == 0 || (code >= 0xd800 && code < 0xe000)) {
        code = REPLACEMENT;
    }
    int rest = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;

    *reader->strings++ = (char)(rest ? (0xff80U >> rest & 0xff) | code >> 6 * rest : code);
    while (rest-- > 0) {
        *reader->strings++ = (char)(0x80 | (code >> 6 * rest & 0x3f));
    }
}

/* The reader stands behind a backslash. */
static bool read_escape(struct literal_reader *reader)
{
    static const char letters[] = "\\'\"abfnrtv";
    static const char meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char letter = *reader->at;
    const char *simple = memchr(letters, letter, sizeof letters - 1);
    int digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    uint32_t code;

    reader->at += simple || digits;
    if (simple) {
        code = (uint32_t)meanings[simple - letters];
    } else if (digits && (!take_digits(reader, 16, digits, digits, &code) || code > 0x10ffff)) {
        return false;
    } else if (!digits && !take_digits(reader, 8, 1, 3, &code)) {
        code = '\\'; /* Python keeps an escape that it does not know */
    }
    /* JSON writes a character beyond 16 bits as two halves. */
    const char *behind = reader->at;
    uint32_t low;
    if (code >> 10 == 0xd800 >> 10 && strncmp(behind, "\\u", 2) == 0) {
        reader->at += 2;
        if (take_digits(reader, 16, 4, 4, &low) && low >> 10 == 0xdc00 >> 10) {
            code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
        } else {
            reader->at = behind;
        }
    }
    put_character(reader, code);
    return true;
}

/* The reader stands at the opening quote. NULL on failure. */
static const char *read_string(struct literal_reader *reader)
{
    const char *string = reader->strings;
    char quote = *reader->at++;

    for (char next; (next = *reader->at++) != quote;) {
        if (!next || (next == '\\' && !read_escape(reader))) {
            return NULL;
        }
        if (next != '\\') {
            *reader->strings++ = next;
        }
    }
    *reader->strings++ = '\0';
    return string;
}

static bool at_string(struct literal_reader *reader)
{
    return take(reader, "") && (*reader->at == '\'' || *reader->at == '"');
}

static bool read_integer(struct literal_reader *reader, int64_t *value)
{
    char *end;

    errno = 0;
    *value = strtoll(reader->at, &end, 10);
    if (end == reader->at || errno || *end == '.' || *end == 'e' || *end == 'E') {
        return false;
    }
    reader->at = end;
    return true;
}

static bool read_number(struct literal_reader *reader, const char *key)
{
    int64_t integer;
    char *end;

    if (read_integer(reader, &integer)) {
        pack_int(&reader->pack, key, integer);
        return true;
    }
    const char *start = reader->at;
    pack_double(&reader->pack, key, strtod(start, &end));
    reader->at = end;
    return end > start;
}

static bool read_value(struct literal_reader *reader, const char *key, int depth);

static bool read_entry(struct literal_reader *reader, int depth)
{
    char digits[NUMBER_BYTES];
    const char *key = NULL;
    int64_t integer;

    if (at_string(reader)) {
        key = read_string(reader);
    } else if (read_integer(reader, &integer)) {
        (void)snprintf(digits, sizeof digits, "%" PRId64, integer);
        key = digits;
    }
    return key && take(reader, ":") && read_value(reader, key, depth);
}

static bool read_items(struct literal_reader *reader, const char *key, const char *closing,
                       int depth)
{
    bool is_map = *closing == '}';

    if (depth > PYTHON_LITERAL_MAX_DEPTH) {
        return false;
    }
    (is_map ? pack_map : pack_array)(&reader->pack, key);
    for (bool may_go_on = true; !take(reader, closing); may_go_on = take(reader, ",")) {
        if (!may_go_on || !(is_map ? read_entry(reader, depth) : read_value(reader, NULL, depth))) {
            return false;
        }
    }
    pack_end(&reader->pack);
    return true;
}

static bool read_value(struct literal_reader *reader, const char *key, int depth)
{
    const char *closing = take(reader, "{")   ? "}"
                          : take(reader, "[") ? "]"
                          : take(reader, "(") ? ")"
                                              : NULL;

    if (closing) {
        return read_items(reader, key, closing, depth + 1);
    }
    if (at_string(reader)) {
        const char *string = read_string(reader);

        pack_string(&reader->pack, key, string);
        return string != NULL;
    }
    bool truth = take(reader, "True") || take(reader, "true");
    if (truth || take(reader, "False") || take(reader, "false")) {
        pack_bool(&reader->pack, key, truth);
        return true;
    }
    if (take(reader, "None") || take(reader, "null")) {
        pack_nil(&reader->pack, key);
        return true;
    }
    return read_number(reader, key);
}

bool python_literal_pack(const char *text, struct pack *pack, const char *key)
{
    char *strings = malloc(2 * strlen(text) + 1);
    struct literal_reader reader = {.at = text, .strings = strings};

    pack_init(&reader.pack);
    bool valid = strings && read_value(&reader, NULL, 0) && take(&reader, "") && !*reader.at;
    pack->failed |= !strings || reader.pack.failed;
    if (valid && !reader.pack.failed) {
        pack_raw(pack, key, reader.pack.data, reader.pack.size);
    }
    pack_fini(&reader.pack);
    free(strings);
    return valid;
}

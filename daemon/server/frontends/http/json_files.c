#include "daemon/server/frontends/http/json_files.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum {
    ESCAPE_DIGITS = 4,
};

/* The character at *at, which moves past it. Common JSON writers escape `/`, `+` and `=`. Gives 0
 * for an escape that base64 has no use for. */
static long next_character(struct byte_span text, size_t *at)
{
    char digits[ESCAPE_DIGITS + 1] = "";
    char first = text.data[(*at)++];

    if (first != '\\' || *at == text.size) {
        return (unsigned char)first;
    }
    char kind = text.data[(*at)++];
    if (kind != 'u' || text.size - *at < ESCAPE_DIGITS) {
        return kind == '/' ? '/' : kind == 'n' || kind == 'r' ? '\n' : 0;
    }
    memcpy(digits, text.data + *at, ESCAPE_DIGITS);
    *at += ESCAPE_DIGITS;
    return strspn(digits, "0123456789abcdefABCDEF") == ESCAPE_DIGITS ? strtol(digits, NULL, 16) : 0;
}

/* Of the standard alphabet or the one for URLs; else -1. */
static int base64_value(long character)
{
    return character >= 'A' && character <= 'Z'   ? (int)character - 'A'
           : character >= 'a' && character <= 'z' ? (int)character - 'a' + 26
           : character >= '0' && character <= '9' ? (int)character - '0' + 52
           : character == '+' || character == '-' ? 62
           : character == '/' || character == '_' ? 63
                                                  : -1;
}

/* Reads the text where it lies, escapes and all, so a file takes no memory outside the budget.
 * Returns the size, or SIZE_MAX if it is not base64. `to` may be NULL. */
static size_t decode_base64(struct byte_span text, char *to)
{
    size_t size = 0;
    unsigned bits = 0;
    int held = 0;
    bool padded = false;

    for (size_t at = 0; at < text.size;) {
        long character = next_character(text, &at);
        int value = base64_value(character);

        if (character == '=' || character == '\n') {
            padded |= character == '=';
            continue;
        }
        if (value < 0 || padded) {
            return SIZE_MAX;
        }
        bits = (bits << 6 | (unsigned)value) & 0xffff;
        held += 6;
        if (held >= 8) {
            held -= 8;
            if (to) {
                to[size] = (char)(bits >> held);
            }
            size++;
        }
    }
    return size;
}

opd_status files_find_json(struct byte_span array, struct image_file *files, size_t count,
                           opd_error *error)
{
    size_t found = 0;
    bool after_value = false;

    for (size_t at = 0; at < array.size; at++) {
        char next = array.data[at];

        if (next == '[' || next == ']' || isspace((unsigned char)next)) {
            continue;
        }
        if (next != (after_value ? ',' : '"') || found == count) {
            return files_wrong_count(count, error);
        }
        after_value = !after_value;
        if (next == ',') {
            continue;
        }
        /* An escaped quote ends it early, but leaves a backslash, which is no base64. */
        const char *start = array.data + at + 1;
        const char *end = memchr(start, '"', array.size - at - 1);
        struct byte_span text = {start, end ? (size_t)(end - start) : 0};
        size_t size = end ? decode_base64(text, NULL) : SIZE_MAX;

        if (size == SIZE_MAX) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "element %zu is not base64, which a file in JSON must be", found);
        }
        files[found++] = (struct image_file){text, size, decode_base64};
        at += text.size + 1;
    }
    return found == count ? OPD_OK : files_wrong_count(count, error);
}

#include "daemon/server/frontends/http/image_files.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum {
    LENGTH_PREFIX = 4,
    ESCAPE_DIGITS = 4,
};

static opd_status wrong_count(size_t count, opd_error *error)
{
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                    "the data is not the shape's %zu BYTES element%s, each a JPEG or PNG file",
                    count, count == 1 ? "" : "s");
}

opd_status files_find_binary(struct http_span data, struct image_file *files, size_t count,
                             opd_error *error)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t size;

        if (data.size < LENGTH_PREFIX) {
            return wrong_count(count, error);
        }
        memcpy(&size, data.data, LENGTH_PREFIX);
        if (size > data.size - LENGTH_PREFIX) {
            return wrong_count(count, error);
        }
        files[i] = (struct image_file){{data.data + LENGTH_PREFIX, size}, size, false};
        data =
            (struct http_span){data.data + LENGTH_PREFIX + size, data.size - LENGTH_PREFIX - size};
    }
    return data.size == 0 ? OPD_OK : wrong_count(count, error);
}

/* The character at *at, which moves past it. Common JSON writers escape `/`, `+` and `=`. Gives 0
 * for an escape that base64 has no use for. */
static long next_character(struct http_span text, size_t *at)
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
static size_t decode_base64(struct http_span text, char *to)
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

opd_status files_find_json(struct http_span array, struct image_file *files, size_t count,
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
            return wrong_count(count, error);
        }
        after_value = !after_value;
        if (next == ',') {
            continue;
        }
        /* An escaped quote ends it early, but leaves a backslash, which is no base64. */
        const char *start = array.data + at + 1;
        const char *end = memchr(start, '"', array.size - at - 1);
        struct http_span text = {start, end ? (size_t)(end - start) : 0};
        size_t size = end ? decode_base64(text, NULL) : SIZE_MAX;

        if (size == SIZE_MAX) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "element %zu is not base64, which a file in JSON must be", found);
        }
        files[found++] = (struct image_file){text, size, true};
        at += text.size + 1;
    }
    return found == count ? OPD_OK : wrong_count(count, error);
}

void file_read(const struct image_file *file, char *to)
{
    if (file->base64) {
        (void)decode_base64(file->source, to);
    } else if (to != file->source.data && file->size > 0) {
        memmove(to, file->source.data, file->size);
    }
}

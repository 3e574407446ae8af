#include "proto/util/text.h"

#include <inttypes.h>
#include <string.h>

struct list_text list_text(int count, const int64_t *items)
{
    struct list_text list = {"["};
    size_t used = 1;

    for (int i = 0; i < count && i < OPD_MAX_RANK; i++) {
        used += (size_t)snprintf(list.text + used, sizeof list.text - used, "%s%" PRId64,
                                 i ? "," : "", items[i]);
    }
    list.text[used] = ']';
    return list;
}

__attribute__((format(printf, 2, 0))) static void append(opd_error *error, const char *format,
                                                         va_list arguments)
{
    size_t used = strlen(error->message);
    size_t room = sizeof error->message - used;

    if ((size_t)vsnprintf(error->message + used, room, format, arguments) >= room) {
        memcpy(error->message + sizeof error->message - sizeof "...", "...", sizeof "...");
    }
}

void error_append(opd_error *error, const char *format, ...)
{
    va_list arguments;

    if (!error) {
        return;
    }
    va_start(arguments, format);
    append(error, format, arguments);
    va_end(arguments);
}

opd_status error_prefix(opd_error *error, const char *format, ...)
{
    opd_error cause = *error;
    va_list arguments;

    error->message[0] = '\0';
    va_start(arguments, format);
    append(error, format, arguments);
    va_end(arguments);
    error_append(error, "%s", cause.message);
    return error->status;
}

/* Returns the character's length, or 0. */
static size_t decode(const char *text, size_t size, uint32_t *code)
{
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;

    if (size == 0) {
        return 0;
    }
    *code = bytes[0];
    if (*code < 0x80) {
        return 1;
    }
    size_t length = *code >= 0xf0 ? 4 : *code >= 0xe0 ? 3 : 2;
    if (*code < 0xc0 || *code > 0xf7 || length > size) {
        return 0;
    }
    *code &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) {
            return 0;
        }
        *code = *code << 6 | (bytes[i] & 0x3f);
    }
    bool surrogate = *code >= 0xd800 && *code <= 0xdfff;
    return *code < least[length] || *code > 0x10ffff || surrogate ? 0 : length;
}

size_t utf8_character(const char *text, size_t size)
{
    uint32_t code;

    return decode(text, size, &code);
}

size_t utf8_prefix(const char *text, size_t size)
{
    size_t valid = 0;

    while (valid < size) {
        size_t length = text[valid] & 0x80 ? utf8_character(text + valid, size - valid) : 1;
        if (length == 0) {
            break;
        }
        valid += length;
    }
    return valid;
}

static bool is_control(uint32_t code)
{
    return code < 0x20 || (code >= 0x7f && code <= 0x9f) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

void text_escape(char *to, size_t capacity, const char *text, size_t size)
{
    size_t used = 0;

    if (capacity == 0) {
        return;
    }
    while (size > 0) {
        uint32_t code;
        size_t length = decode(text, size, &code);
        bool plain = length > 0 && !is_control(code);

        if (capacity - used <= (plain ? length : 4)) {
            break;
        }
        if (plain) {
            memcpy(to + used, text, length);
            used += length;
        } else {
            used += (size_t)snprintf(to + used, 5, "\\x%02x", (unsigned char)*text);
            length = 1;
        }
        text += length;
        size -= length;
    }
    to[used] = '\0';
}

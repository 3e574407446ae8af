/* Small pieces of text for messages, logs and terminals. */
#ifndef PROTO_UTIL_TEXT_H
#define PROTO_UTIL_TEXT_H

#include <opd/types.h>

/* Returned by value, so that list_text(...).text can be an argument of printf. */
struct list_text {
    char text[OPD_MAX_RANK * 21 + 3];
};

/* "[1,3,224,224]", for a count of at most OPD_MAX_RANK. */
struct list_text list_text(int count, const int64_t *items);

/* Puts formatted text before the message of a failed call, and returns its status. */
__attribute__((format(printf, 2, 3))) opd_status error_prefix(opd_error *error, const char *format,
                                                              ...);

/* Puts formatted text after it. A message that is full ends in "...". */
__attribute__((format(printf, 2, 3))) void error_append(opd_error *error, const char *format, ...);

/* The length of the well-formed UTF-8 character that starts `text`, or 0. */
size_t utf8_character(const char *text, size_t size);
/* The length of the longest well-formed start of `text`. */
size_t utf8_prefix(const char *text, size_t size);

/* Copies text so that it is safe on one line of a terminal or log: control characters, direction
 * overrides and bytes that are not UTF-8 become \xNN. Cuts it to fit, and always terminates it. */
void text_escape(char *to, size_t capacity, const char *text, size_t size);

#endif

/* Whole numbers as people type them, with no sign. A reader that fails may have written to its
 * result. */
#ifndef BASE_NUMBER_H
#define BASE_NUMBER_H

#include <stdbool.h>
#include <stddef.h>

/* Returns what follows the digits, or NULL. */
const char *number_digits(const char *text, size_t *value);

bool number_count(const char *text, size_t least, size_t most, size_t *value);

/* A count that may end in K, M or G. */
bool number_bytes(const char *text, size_t least, size_t most, size_t *value);

#endif
